"""Phi-3.5-MoE: sparsemixer routing, LayerNorm with bias (despite `rms_norm_eps`), and its own LongRoPE magnitude."""

import math
from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.mlp import expert_parts, experts
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import MAX_CONTEXT, MAX_EXPERTS, Values, setting
from mlx_run.archs.ops.specs import Routing
from mlx_run.quant.files.checkpoint import Checkpoint

# llama.cpp's converter writes what Phi-3's formula gives in place of the value that this model was trained with.
CONVERTER_MAGNITUDE = 1.190238
TRAINED_MAGNITUDE = 1.243163121016122


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    num_local_experts: int = setting("expert_count", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count", only=(2,))
    router_jitter_noise: float = 0.01
    sliding_window: int | None = setting("attention.sliding_window", None, least=0, most=MAX_CONTEXT)
    attention_bias: bool = False
    lm_head_bias: bool = False
    saved_untied = True

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values = super().from_gguf(checkpoint)
        if magnitude := (values["rope_scaling"] or {}).pop("attention_factor", None):
            if math.isclose(magnitude, CONVERTER_MAGNITUDE, abs_tol=1e-5):
                magnitude = TRAINED_MAGNITUDE
            values["rope_scaling"] |= {"short_mscale": magnitude, "long_mscale": magnitude}
        return values | {"lm_head_bias": "output.bias" in checkpoint.tensors}

    def saved(self) -> Values:
        values = super().saved()
        if self.rope_type == "longrope":
            scaling = values["rope_scaling"]
            scaling["short_mscale"], scaling["long_mscale"] = make_rope(self).magnitudes.tolist()
            values["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        return values

    def mlx_lm_lacks(self) -> str | None:
        return None if self.attention_bias and self.lm_head_bias else "Phi-3.5-MoE without biases"

    def mlx_lm_fault(self) -> str:
        return "it always takes LongRoPE's long factors"


def build(config: Settings, binder: Binder) -> Decoder:
    norm = Norms(config.hidden_size, config.rms_norm_eps, centred=True)
    spec = attention_spec(config, config.sliding_window)
    routing = Routing("sparsemixer", config.num_experts_per_tok, normalise=False, jitter=config.router_jitter_noise)
    sizes = (config.num_local_experts, config.hidden_size, config.intermediate_size)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        qkv = separate_qkv(weights, config, config.attention_bias)
        attention = rotary_attention(weights, config, spec, rope, qkv, config.attention_bias)
        moe = weights.within("block_sparse_moe")
        stacks = expert_parts(moe, *sizes, single=("w1", "w3", "w2"))
        return assembly.layer(weights, norm, attention, experts(moe, "gate", routing, stacks))

    layers = [layer(weights) for weights in binder.layers(config.num_hidden_layers)]
    final_norm = norm(binder, assembly.FINAL_NORM)
    return assembly.decoder(binder, config, layers, final_norm, head_bias=config.lm_head_bias)
