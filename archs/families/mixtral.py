"""Mixtral: Llama with experts."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import llama
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.mlp import expert_parts, experts
from mlx_run.archs.load.values import MAX_EXPERTS, Values, setting
from mlx_run.archs.ops.specs import Routing


@dataclass(frozen=True, kw_only=True)
class Settings(llama.Settings):
    num_local_experts: int = setting("expert_count", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")
    rope_theta: float = setting("rope.freq_base", 1e6)
    rms_norm_eps: float = setting("attention.layer_norm_rms_epsilon", 1e-5)
    mlx_lm_scales_rope = False

    def saved(self) -> Values:
        return super().saved() | {"model_type": "mixtral"}


def build(config: Settings, binder: Binder) -> Decoder:
    sizes = (config.num_local_experts, config.hidden_size, config.intermediate_size)

    def mlp(weights: Binder) -> Experts:
        moe = weights.within("block_sparse_moe")
        stacks = expert_parts(moe, *sizes, single=("w1", "w3", "w2"))
        return experts(moe, "gate", Routing("softmax", config.num_experts_per_tok), stacks)

    return llama.build(config, binder, mlp)
