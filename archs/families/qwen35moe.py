"""Qwen3.5's mixtures of experts, with a gated shared one. Qwen3-Next is the same model, and is saved as one."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import qwen35
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.load.binder import Binder, Name
from mlx_run.archs.load.gguf_keys import tensor_shape
from mlx_run.archs.load.mlp import expert_parts, experts, swiglu_parts
from mlx_run.archs.load.values import MAX_EXPERTS, Values, setting
from mlx_run.archs.ops.specs import Routing
from mlx_run.quant.files.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings(qwen35.Settings):
    intermediate_size: int = setting(default=0, least=0)
    num_experts: int = setting("expert_count", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")
    moe_intermediate_size: int = setting("expert_feed_forward_length")
    shared_expert_intermediate_size: int = setting("expert_shared_feed_forward_length")
    norm_topk_prob: bool = setting("norm_top_k_prob", True)
    decoder_sparse_step: int = setting(default=1, only=(1,))

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """Not every converter states the widths."""
        shared = tensor_shape(checkpoint, "blk.0.ffn_down_shexp.weight")[-1]
        routed = tensor_shape(checkpoint, "blk.0.ffn_down_exps.weight")[-1]
        return super().from_gguf(checkpoint) | {
            "moe_intermediate_size": routed,
            "shared_expert_intermediate_size": shared,
        }


def build(config: Settings, binder: Binder) -> Decoder:
    hidden, routing = config.hidden_size, Routing("softmax", config.num_experts_per_tok, config.norm_topk_prob)

    def mlp(weights: Binder) -> Experts:
        moe = weights.within("mlp")
        stacks = expert_parts(moe, config.num_experts, hidden, config.moe_intermediate_size)
        shared = swiglu_parts(
            moe.within("shared_expert"), hidden, config.shared_expert_intermediate_size, gguf_ending="_shexp"
        )
        return experts(moe, "gate", routing, stacks, shared, Name("shared_expert_gate", "ffn_gate_inp_shexp"))

    return qwen35.build(config, binder, mlp)
