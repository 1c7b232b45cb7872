"""Qwen3: Llama with an RMSNorm on each query and key head."""

from collections.abc import Callable
from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import qwen2
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, head_norms, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.mlp import dense_swiglu
from mlx_run.archs.load.rope_scaling import make_rope


@dataclass(frozen=True, kw_only=True)
class Settings(qwen2.Settings):
    attention_bias: bool = False

    def mlx_lm_lacks(self) -> str | None:
        return "attention biases for Qwen3" if self.attention_bias else None


def build(config: Settings, binder: Binder, mlp: Callable[[Binder], Mlp | Experts] | None = None) -> Decoder:
    norm, spec = Norms(config.hidden_size, config.rms_norm_eps), attention_spec(config)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        qkv = separate_qkv(weights, config, config.attention_bias)
        head_norm = head_norms(weights, norm, spec)
        attention = rotary_attention(weights, config, spec, rope, qkv, config.attention_bias, head_norm=head_norm)
        return assembly.layer(weights, norm, attention, mlp(weights) if mlp else dense_swiglu(weights, config))

    layers = [layer(weights) for weights in binder.layers(config.num_hidden_layers)]
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
