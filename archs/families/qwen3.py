"""Qwen3: Llama with an RMSNorm on each query and key head."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import qwen2
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load import assembly
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.ops.specs import Norm


@dataclass(frozen=True, kw_only=True)
class Settings(qwen2.Settings):
    attention_bias: bool = False

    def mlx_lm_lacks(self) -> str | None:
        return "attention biases for Qwen3" if self.attention_bias else None


def build(config: Settings, binder: Binder, mlp: Callable[[Binder], Mlp | Experts] | None = None) -> Decoder:
    norm, spec = assembly.norms(config.hidden_size, config.rms_norm_eps), assembly.attention_spec(config)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        qkv = assembly.separate_qkv(weights, config, config.attention_bias)
        attention = assembly.rotary_attention(weights, config, spec, rope, qkv, config.attention_bias)
        query, key = (weights.bind(Name(f"self_attn.{x}_norm", f"attn_{x}_norm"), (spec.head_size,)) for x in "qk")
        per_head = weights.planner.vector([query] * spec.heads + [key] * spec.kv_heads, rows=spec.heads + spec.kv_heads)
        attention = replace(attention, head_norm=Norm(per_head, None, config.rms_norm_eps))
        return assembly.layer(weights, norm, attention, mlp(weights) if mlp else assembly.dense_swiglu(weights, config))

    layers = [layer(weights) for weights in binder.layers(config.num_hidden_layers)]
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
