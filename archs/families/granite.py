"""IBM's Granite: Llama, with a multiplier at each joint."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.mlp import dense_swiglu, swiglu
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import Values, setting
from mlx_run.quant.files.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    embedding_multiplier: float = setting("embedding_scale", 1.0)
    attention_multiplier: float = setting("attention.scale", 1.0)
    residual_multiplier: float = setting("residual_scale", 1.0)
    logits_scaling: float = setting("logit_scale", 1.0)
    attention_bias: bool = False
    mlp_bias: bool = False
    has_rope: bool = setting("rope.scaling.finetuned", True, only=(True,))

    @classmethod
    def from_json(cls, values: Values) -> Values:
        width = values.get("shared_intermediate_size") if values["model_type"] == "granitemoehybrid" else None
        return super().from_json(values) | ({"intermediate_size": width} if width else {})

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        return super().from_gguf(checkpoint) | {"mlp_bias": "blk.0.ffn_up.bias" in checkpoint.tensors}


def build(config: Settings, binder: Binder, mlp: Callable[[Binder], Experts] | None = None) -> Decoder:
    norm, rope = Norms(config.hidden_size, config.rms_norm_eps), make_rope(config)
    spec = attention_spec(config, scale=config.attention_multiplier)

    def layer(weights: Binder) -> Layer:
        qkv = separate_qkv(weights, config, config.attention_bias, gguf_interleaves=True)
        attention = rotary_attention(weights, config, spec, rope, qkv, config.attention_bias)
        plain = assembly.layer(weights, norm, attention, mlp(weights) if mlp else _mlp(weights, config))
        return replace(plain, branch_scale=config.residual_multiplier)

    return assembly.decoder(
        binder,
        config,
        [layer(weights) for weights in binder.layers(config.num_hidden_layers)],
        norm(binder, assembly.FINAL_NORM),
        embedding_scale=config.embedding_multiplier,
        logit_divisor=config.logits_scaling,
    )


def _mlp(binder: Binder, config: Settings) -> Mlp:
    """Granite 4's is the shared expert of a mixture that has no others."""
    hidden, width, joined = config.hidden_size, config.intermediate_size, Name("shared_mlp.input_linear")
    if not binder.stored(joined):
        return dense_swiglu(binder, config, config.mlp_bias)
    both = assembly.find_projection(binder, joined, 2 * width, hidden)
    down = assembly.find_projection(binder, Name("shared_mlp.output_linear"), hidden, width)
    parts = {"gate": both.take(range(width)), "up": both.take(range(width, 2 * width)), "down": down}
    return swiglu(binder, [assembly.keep_projection(binder, Name(f"mlp.{x}_proj"), part) for x, part in parts.items()])
