"""Qwen3's mixtures of experts."""

from dataclasses import dataclass

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.families import qwen3
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.gguf_keys import gguf_value, tensor_shape
from mlx_run.archs.load.mlp import dense_swiglu, expert_parts, experts
from mlx_run.archs.load.values import MAX_EXPERTS, Values, setting
from mlx_run.archs.ops.specs import Routing
from mlx_run.quant.files.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Settings(qwen3.Settings):
    num_experts: int = setting("expert_count", alias="num_local_experts", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")
    moe_intermediate_size: int = setting("expert_feed_forward_length")
    norm_topk_prob: bool = False
    decoder_sparse_step: int = setting(default=1)
    mlp_only_layers: tuple[int, ...] | None = setting(default=None, least=0)
    mlx_lm_scales_rope = False

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """Ollama's converter leaves the experts' width out, and llama.cpp's the renormalising."""
        return super().from_gguf(checkpoint) | {
            "moe_intermediate_size": tensor_shape(checkpoint, "blk.0.ffn_down_exps.weight")[-1],
            "norm_topk_prob": gguf_value(checkpoint, "norm_top_k_prob") is not False,
        }

    def saved(self) -> Values:
        return {"mlp_only_layers": []} | super().saved()


def build(config: Settings, binder: Binder) -> Decoder:
    routing = Routing("softmax", config.num_experts_per_tok, config.norm_topk_prob)

    def mlp(weights: Binder) -> Mlp | Experts:
        index = weights.layer_index or 0
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step:
            return dense_swiglu(weights, config)
        moe = weights.within("mlp")
        stacks = expert_parts(moe, config.num_experts, config.hidden_size, config.moe_intermediate_size)
        return experts(moe, "gate", routing, stacks)

    return qwen3.build(config, binder, mlp)
