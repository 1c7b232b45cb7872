"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.mlp import dense_swiglu
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import setting


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    use_sliding_window: bool = setting(default=False, only=(False,))


def build(config: Settings, binder: Binder) -> Decoder:
    norm, spec = Norms(config.hidden_size, config.rms_norm_eps), attention_spec(config)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        attention = rotary_attention(weights, config, spec, rope, separate_qkv(weights, config, bias=True))
        return assembly.layer(weights, norm, attention, dense_swiglu(weights, config))

    layers = [layer(weights) for weights in binder.layers(config.num_hidden_layers)]
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
