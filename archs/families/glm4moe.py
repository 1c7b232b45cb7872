"""GLM-4.5 to 4.7: experts chosen by biased sigmoids, a shared one, and a multi-token head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.layer import Layer, Mixer
from mlx_run.archs.load import assembly
from mlx_run.archs.load.assembly import Norms
from mlx_run.archs.load.attention import attention_spec, head_norms, rotary_attention, separate_qkv
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.gguf_keys import gguf_number
from mlx_run.archs.load.mlp import dense_swiglu, expert_parts, experts, swiglu_parts
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import SwigluConfig
from mlx_run.archs.load.values import MAX_EXPERTS, MAX_LAYERS, Values, setting
from mlx_run.archs.ops.specs import Routing
from mlx_run.quant.files.checkpoint import Checkpoint

HEAD_NAMES = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head.norm": "shared_head_norm"}


@dataclass(frozen=True, kw_only=True)
class MixtureSettings(SwigluConfig):
    first_k_dense_replace: int = setting("leading_dense_block_count", 1, least=0, most=MAX_LAYERS)
    mlp_layer_types: tuple[str, ...] | None = None
    moe_intermediate_size: int = setting("expert_feed_forward_length")
    n_routed_experts: int = setting("expert_count", most=MAX_EXPERTS)
    n_shared_experts: int = setting("expert_shared_count", 0, least=0, most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")
    routed_scaling_factor: float = setting("expert_weights_scale", 1.0)
    norm_topk_prob: bool = setting("expert_weights_norm", True)
    scoring_func: str = setting(default="sigmoid", only=("sigmoid", "softmax"))
    n_group: int = setting("expert_group_count", 1, least=0, only=(0, 1))
    saved_untied = True

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        values, metadata = super().from_gguf(checkpoint), checkpoint.metadata
        is_glm = metadata["general.architecture"] != "deepseek2" or str(metadata.get("tokenizer.ggml.pre")) == "glm4"
        gating = gguf_number(checkpoint, "expert_gating_func") or (2 if is_glm else 1)
        if values["norm_topk_prob"] is None:  # it is written only when true
            values["norm_topk_prob"] = False
        return values | {
            # llama.cpp's converter counts no dense layers if config.json lists them, as transformers 5 does.
            "first_k_dense_replace": gguf_number(checkpoint, "leading_dense_block_count")
            or sum(f"blk.{index}.ffn_down.weight" in checkpoint.tensors for index in range(MAX_LAYERS)),
            "scoring_func": {1: "softmax", 2: "sigmoid"}.get(gating, f"expert_gating_func {gating}"),
        }

    def saved(self) -> Values:
        values = super().saved() | {"n_group": 1, "topk_group": 1, "n_shared_experts": self.n_shared_experts or None}
        if self.mlp_layer_types:
            values["first_k_dense_replace"] = self.mlp_layer_types.count("dense")
        return values

    def mlx_lm_lacks(self) -> str | None:
        return "a softmax router for GLM" if self.scoring_func == "softmax" else None


@dataclass(frozen=True, kw_only=True)
class Settings(MixtureSettings):
    partial_rotary_factor: float = 0.5
    attention_bias: bool = False
    use_qk_norm: bool = False
    mlx_lm_scales_rope = False

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        return super().from_gguf(checkpoint) | {"use_qk_norm": "blk.0.attn_q_norm.weight" in checkpoint.tensors}


def build(config: Settings, binder: Binder) -> Decoder:
    norm, spec, rope = Norms(config.hidden_size, config.rms_norm_eps), attention_spec(config), make_rope(config)

    def attention(weights: Binder) -> Attention:
        head_norm = head_norms(weights, norm, spec) if config.use_qk_norm else None
        qkv = separate_qkv(weights, config, config.attention_bias)
        return rotary_attention(weights, config, spec, rope, qkv, head_norm=head_norm)

    return with_attention(config, binder, attention)


def with_attention(config: MixtureSettings, binder: Binder, attention: Callable[[Binder], Mixer]) -> Decoder:
    norm, count = Norms(config.hidden_size, config.rms_norm_eps), config.num_hidden_layers
    kinds = config.mlp_layer_types or ("dense",) * min(config.first_k_dense_replace, count)

    def layer(index: int, weights: Binder) -> Layer:
        is_dense = kinds[index : index + 1] == ("dense",)
        mlp = dense_swiglu(weights, config) if is_dense else _experts(weights.within("mlp"), config)
        return assembly.layer(weights, norm, attention(weights), mlp)

    layers = [layer(index, weights) for index, weights in enumerate(binder.layers(count))]
    decoder = assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))
    binder.ignore(place := Name(f"model.layers.{count}", f"blk.{count}"))
    head = binder.draft_head(count).within(*place)
    names = [Name(name, f"nextn.{other}") for name, other in HEAD_NAMES.items()]
    return replace(decoder, draft_head=assembly.draft_head(head, norm, names, layer(count, head)))


def _experts(binder: Binder, config: MixtureSettings) -> Experts:
    count, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    rule: Literal["sigmoid", "softmax"] = "sigmoid" if config.scoring_func == "sigmoid" else "softmax"
    bias, shared = None, []
    if rule == "sigmoid":
        bias_name = Name("gate.e_score_correction_bias", "exp_probs_b.bias|exp_probs_b")
        bias = binder.planner.vector([binder.saved_as(binder.bind(bias_name, (count,), ""), Layout(float32=True))])
    if config.n_shared_experts:
        shared_width = width * config.n_shared_experts
        shared = swiglu_parts(binder.within("shared_experts"), hidden, shared_width, gguf_ending="_shexp")
    routing = Routing(rule, config.num_experts_per_tok, config.norm_topk_prob, config.routed_scaling_factor, bias)
    return experts(binder, "gate", routing, expert_parts(binder, count, hidden, width), shared)
