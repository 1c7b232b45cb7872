"""Phi-3, Phi-3.5-mini and Phi-4: joined projections, a sliding window, partial rotary and LongRoPE."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, rotary_attention
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.gguf_keys import gguf_number
from mlx_run.archs.load.mlp import swiglu
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import MAX_CONTEXT, Values, setting
from mlx_run.quant.files.checkpoint import Checkpoint

QKV = Name("self_attn.qkv_proj", "attn_qkv")
GATE_UP = Name("mlp.gate_up_proj", "ffn_up")
DOWN = Name("mlp.down_proj", "ffn_down")


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    sliding_window: int | None = setting("attention.sliding_window", None, least=0, most=MAX_CONTEXT)

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values = super().from_gguf(checkpoint)
        # Files from before July 2024 lack the key, and the 4k models break past 2,048 tokens without their window.
        if values["sliding_window"] is None and gguf_number(checkpoint, "context_length") == 4096:
            values["sliding_window"] = 2047
        return values

    def mlx_lm_fault(self) -> str:
        return "it ignores the sliding window, and always takes LongRoPE's long factors"


def build(config: Settings, binder: Binder) -> Decoder:
    hidden, width = config.hidden_size, config.intermediate_size
    norm = Norms(hidden, config.rms_norm_eps)
    spec = attention_spec(config, config.sliding_window)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        qkv = assembly.projection(weights, QKV, (spec.heads + spec.slots) * spec.head_size, hidden)
        attention = rotary_attention(weights, config, spec, rope, [qkv])
        gate_up = assembly.projection(weights, GATE_UP, 2 * width, hidden)
        mlp = swiglu(weights, [gate_up, assembly.projection(weights, DOWN, hidden, width)])
        return assembly.layer(weights, norm, attention, mlp)

    layers = [layer(weights) for weights in binder.layers(config.num_hidden_layers)]
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
