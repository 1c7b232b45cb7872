"""StarCoder and SantaCoder (gpt_bigcode): multi-query attention and learned positions."""

from dataclasses import dataclass, replace

import numpy as np

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms, Projection
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.gguf_keys import gguf_number, tensor_shape
from mlx_run.archs.load.settings import Config
from mlx_run.archs.load.values import Values, renamed, setting
from mlx_run.archs.ops.specs import Activation, AttentionSpec
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.tensors import Tensor

QKV = Name("attn.c_attn", "attn_qkv")
FIRST_QKV = "blk.0.attn_qkv.weight"
NORMS = (Name("ln_1", "attn_norm"), Name("ln_2", "ffn_norm"))
ACTIVATIONS = {"gelu": Activation("gelu"), "relu2": Activation("squared_relu")}


@dataclass(frozen=True, kw_only=True)
class Settings(Config):
    n_inner: int | None = setting("feed_forward_length", None)
    layer_norm_epsilon: float = setting("attention.layer_norm_epsilon", 1e-5)
    activation_function: str = setting(
        default="gelu_pytorch_tanh", only=("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu", "relu2")
    )
    multi_query: bool = True
    scale_attn_weights: bool = True
    add_cross_attention: bool = setting(default=False, only=(False,))
    tie_word_embeddings: bool = True

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """The converter writes one key head and a width of 4 x hidden for every model, so the tensors decide."""
        values = super().from_gguf(checkpoint)
        hidden, heads = gguf_number(checkpoint, "embedding_length"), gguf_number(checkpoint, "attention.head_count")
        has_one_key = tensor_shape(checkpoint, FIRST_QKV)[0] != 3 * hidden
        return values | {
            "multi_query": has_one_key or _repeats_one_key(checkpoint.tensors[FIRST_QKV], hidden, heads),
            "n_inner": tensor_shape(checkpoint, "blk.0.ffn_up.weight")[0],
        }

    def saved(self) -> Values:
        values = renamed(super().saved(), hidden_size="n_embd", num_hidden_layers="n_layer")
        values = renamed(values, num_attention_heads="n_head", max_position_embeddings="n_positions")
        return values | {"n_inner": self.n_inner or 4 * self.hidden_size}

    def mlx_lm_fault(self) -> str | None:
        if self.activation_function == "relu2":
            return "it always takes GELU"
        return None if self.multi_query else "without multi-query, it takes the attention weights in another order"


def _repeats_one_key(qkv: Tensor, hidden: int, heads: int) -> bool:
    """The earliest files hold the one key, and the one value, once for each head."""
    if qkv.shape != (3 * hidden, hidden) or not 1 < heads <= hidden:
        return False
    key, last_key = (qkv.read(start, start + 1) for start in (hidden, 2 * hidden - hidden // heads))
    return bool(np.array_equal(key, last_key))


def build(config: Settings, binder: Binder) -> Decoder:
    hidden, heads, size = config.hidden_size, config.num_attention_heads, config.head_size
    config.require(heads * size == hidden, "the heads do not divide the hidden size")
    width = config.n_inner or 4 * hidden
    norm = Norms(hidden, config.layer_norm_epsilon, centred=True)
    spec = AttentionSpec(
        heads, 1 if config.multi_query else heads, size, size**-0.5 if config.scale_attn_weights else 1
    )
    activation = ACTIVATIONS.get(config.activation_function, Activation("gelu_tanh"))

    def layer(weights: Binder) -> Layer:
        weights.ignore(Name("attn.bias|attn.masked_bias", "attn.bias"))  # masks that early checkpoints saved
        output = assembly.projection(weights, Name("attn.c_proj", "attn_output"), hidden, hidden, bias=True)
        up = assembly.projection(weights, Name("mlp.c_fc", "ffn_up"), width, hidden, bias=True)
        down = assembly.projection(weights, Name("mlp.c_proj", "ffn_down"), hidden, width, bias=True)
        qkv, output_linear = assembly.linear(weights, _qkv(weights, config, spec)), assembly.linear(weights, output)
        mlp = Mlp(assembly.linear(weights, up), activation, assembly.linear(weights, down))
        return assembly.layer(weights, norm, Attention(spec, qkv, output_linear, rotary=None), mlp, NORMS)

    positions = binder.bind(Name("transformer.wpe", "position_embd"), (config.max_position_embeddings, hidden))
    decoder = assembly.decoder(
        binder,
        config,
        [layer(weights) for weights in binder.layers(config.num_hidden_layers, "transformer.h")],
        norm(binder, Name("transformer.ln_f", "output_norm")),
        embedding_name=Name("transformer.wte", "token_embd"),
    )
    return replace(decoder, position_table=binder.planner.packed(positions))


def _qkv(binder: Binder, config: Settings, spec: AttentionSpec) -> Projection:
    """As all queries, all keys, all values."""
    checkpoint, hidden, size = binder.checkpoint, config.hidden_size, spec.head_size
    first = checkpoint.tensors.get(FIRST_QKV)
    if config.multi_query and not (first and first.shape == (3 * hidden, hidden)):
        return assembly.projection(binder, QKV, hidden + 2 * size, hidden, bias=True)
    found = assembly.find_projection(binder, QKV, 3 * hidden, hidden, bias=True)
    if config.multi_query:
        return assembly.keep_projection(binder, QKV, found.take(np.r_[: hidden + size, 2 * hidden : 2 * hidden + size]))
    by_role = np.arange(3 * hidden).reshape(spec.heads, 3, -1).swapaxes(0, 1).ravel()
    # transformers keeps each head's query, key and value together. The converter that claims one key head copies that.
    if first and gguf_number(checkpoint, "attention.head_count_kv") != 1:
        assembly.keep_projection(binder, QKV, found.take(np.argsort(by_role)))
        return found
    return assembly.keep_projection(binder, QKV, found).take(by_role)
