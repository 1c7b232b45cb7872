"""IBM's Granite mixtures of experts: Llama's attention, and a multiplier at each joint."""

from dataclasses import dataclass, replace

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import MAX_EXPERTS, SwigluConfig, setting
from mlx_run.archs.ops.specs import Routing


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    num_local_experts: int = setting("expert_count", most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")
    embedding_multiplier: float = setting("embedding_scale", 1.0)
    attention_multiplier: float = setting("attention.scale", 1.0)
    residual_multiplier: float = setting("residual_scale", 1.0)
    logits_scaling: float = setting("logit_scale", 1.0)
    attention_bias: bool = False


def build(config: Settings, binder: Binder) -> Decoder:
    norm = assembly.norms(config.hidden_size, config.rms_norm_eps)
    spec = assembly.attention_spec(config, scale=config.attention_multiplier)
    routing = Routing("softmax", config.num_experts_per_tok)
    rope = make_rope(config)

    def layer(weights: Binder) -> Layer:
        qkv = assembly.separate_qkv(weights, config, config.attention_bias, gguf_interleaves=True)
        attention = assembly.rotary_attention(weights, config, spec, rope, qkv, config.attention_bias)
        moe = weights.within("block_sparse_moe")
        stacks = assembly.expert_parts(moe, config.num_local_experts, config.hidden_size, config.intermediate_size)
        plain = assembly.layer(weights, norm, attention, assembly.experts(moe, "router.layer", routing, stacks))
        return replace(plain, branch_scale=config.residual_multiplier)

    return assembly.decoder(
        binder,
        config,
        [layer(weights) for weights in binder.layers(config.num_hidden_layers)],
        norm(binder, assembly.FINAL_NORM),
        embedding_scale=config.embedding_multiplier,
        logit_divisor=config.logits_scaling,
    )
