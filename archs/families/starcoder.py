"""StarCoder and SantaCoder (gpt_bigcode): multi-query attention and learned positions."""

from dataclasses import dataclass

import numpy as np

from mlx_run.archs import assembly
from mlx_run.archs.assembly import Projection
from mlx_run.archs.binder import Binder, Name
from mlx_run.archs.blocks import Attention, Layer, Mlp
from mlx_run.archs.config import Config, Values, gguf_number, setting, tensor_shape
from mlx_run.archs.decoder import Decoder
from mlx_run.archs.specs import Activation, AttentionSpec
from mlx_run.quant.checkpoint import Checkpoint

QKV = Name("attn.c_attn", "attn_qkv")
NORMS = (Name("ln_1", "attn_norm"), Name("ln_2", "ffn_norm"))


@dataclass(frozen=True, kw_only=True)
class Settings(Config):
    n_inner: int | None = setting("feed_forward_length", None)
    layer_norm_epsilon: float = setting("attention.layer_norm_epsilon", 1e-5)
    activation_function: str = setting(
        default="gelu_pytorch_tanh", only=("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
    )
    multi_query: bool = True
    scale_attn_weights: bool = True
    add_cross_attention: bool = setting(default=False, only=(False,))
    tie_word_embeddings: bool = True

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """The earliest files repeat the one key and value for each head, whatever their head count says."""
        rows = tensor_shape(checkpoint, "blk.0.attn_qkv.weight")[0]
        return super().from_gguf(checkpoint) | {"multi_query": rows != 3 * gguf_number(checkpoint, "embedding_length")}


def build(config: Settings, binder: Binder) -> Decoder:
    hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
    config.require(heads * size == hidden, "the heads do not divide the hidden size")
    width = config.n_inner or 4 * hidden
    norm = assembly.norms(hidden, config.layer_norm_epsilon, centred=True)
    spec = AttentionSpec(
        heads, 1 if config.multi_query else heads, size, size**-0.5 if config.scale_attn_weights else 1
    )
    gelu = Activation("gelu" if config.activation_function == "gelu" else "gelu_tanh")

    def layer(weights: Binder) -> Layer:
        weights.ignore(Name("attn.bias|attn.masked_bias", "attn.bias"))  # masks that early checkpoints saved
        output = assembly.projection(weights, Name("attn.c_proj", "attn_output"), hidden, hidden, bias=True)
        up = assembly.projection(weights, Name("mlp.c_fc", "ffn_up"), width, hidden, bias=True)
        down = assembly.projection(weights, Name("mlp.c_proj", "ffn_down"), hidden, width, bias=True)
        qkv, output_linear = assembly.linear(weights, _qkv(weights, config, spec)), assembly.linear(weights, output)
        mlp = Mlp(assembly.linear(weights, up), gelu, assembly.linear(weights, down))
        return assembly.layer(weights, norm, Attention(spec, qkv, output_linear, pairing=None), mlp, NORMS)

    positions = binder.bind(Name("transformer.wpe", "position_embd"), (config.max_position_embeddings, hidden))
    return assembly.decoder(
        binder,
        config,
        binder.planner.packed(positions),
        [layer(weights) for weights in binder.layers(config.num_hidden_layers, "transformer.h")],
        norm(binder, Name("transformer.ln_f", "output_norm")),
        embedding_name=Name("transformer.wte", "token_embd"),
    )


def _qkv(binder: Binder, config: Settings, spec: AttentionSpec) -> Projection:
    """Without multi-query, safetensors keep each head's query, key and value together, and GGUF does not."""
    rows = (spec.heads + spec.slots) * spec.head_size
    found = assembly.find_projection(binder, QKV, rows, config.hidden_size, bias=True)
    if config.multi_query:
        return assembly.keep_projection(binder, QKV, found)
    by_role = np.arange(rows).reshape(spec.heads, 3, -1).swapaxes(0, 1).ravel()
    if binder.checkpoint.is_gguf:
        assembly.keep_projection(binder, QKV, found.take(np.argsort(by_role)))
        return found
    return assembly.keep_projection(binder, QKV, found).take(by_role)
