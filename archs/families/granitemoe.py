"""Granite's mixtures of experts."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import granite
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.mlp import expert_parts, experts
from mlx_run.archs.load.values import MAX_EXPERTS, setting
from mlx_run.archs.ops.specs import Routing


@dataclass(frozen=True, kw_only=True)
class Settings(granite.Settings):
    num_local_experts: int = setting("expert_count", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")


def build(config: Settings, binder: Binder) -> Decoder:
    def mlp(weights: Binder) -> Experts:
        moe = weights.within("block_sparse_moe")
        stacks = expert_parts(moe, config.num_local_experts, config.hidden_size, config.intermediate_size)
        return experts(moe, "router.layer", Routing("softmax", config.num_experts_per_tok), stacks)

    return granite.build(config, binder, mlp)
