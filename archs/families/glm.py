"""GLM-4.7-Flash, and other `deepseek2` files that need nothing more: latent attention and a shared expert."""

from dataclasses import dataclass
from typing import Literal

from mlx_run.archs.decoder import Decoder
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.latent import LatentAttention
from mlx_run.archs.layers.layer import Layer
from mlx_run.archs.layers.rope import Pairing, Rotary
from mlx_run.archs.load import assembly
from mlx_run.archs.load.binder import Binder, Layout, Name
from mlx_run.archs.load.rope_scaling import make_rope
from mlx_run.archs.load.settings import (
    MAX_EXPERTS,
    MAX_HEAD_SIZE,
    MAX_LAYERS,
    SwigluConfig,
    Values,
    gguf_number,
    setting,
    tensor_shape,
)
from mlx_run.archs.ops.specs import AttentionSpec, Norm, Routing
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix, stack

LATENT_NORM_EPS = 1e-6  # the maker's code leaves these two norms at the default, whatever `rms_norm_eps` says
KEY_UP, VALUE_UP = Name("embed_q", "attn_k_b"), Name("unembed_out", "attn_v_b")
JOINED_UP = Name("kv_b_proj", "attn_kv_b")


@dataclass(frozen=True, kw_only=True)
class Settings(SwigluConfig):
    q_lora_rank: int | None = setting("attention.q_lora_rank", None, least=0)
    kv_lora_rank: int = setting("attention.kv_lora_rank", most=MAX_HEAD_SIZE)
    qk_nope_head_dim: int = setting(most=MAX_HEAD_SIZE)
    qk_rope_head_dim: int = setting("rope.dimension_count", most=MAX_HEAD_SIZE)
    v_head_dim: int = setting(most=MAX_HEAD_SIZE)
    first_k_dense_replace: int = setting("leading_dense_block_count", 1, least=0, most=MAX_LAYERS)
    mlp_layer_types: list[str] | None = None
    moe_intermediate_size: int = setting("expert_feed_forward_length")
    n_routed_experts: int = setting("expert_count", most=MAX_EXPERTS)
    n_shared_experts: int = setting("expert_shared_count", 0, least=0, most=MAX_EXPERTS)
    num_experts_per_tok: int = setting("expert_used_count")
    routed_scaling_factor: float = setting("expert_weights_scale", 1.0)
    norm_topk_prob: bool = setting("expert_weights_norm", True)
    scoring_func: str = setting(default="sigmoid", only=("sigmoid", "softmax"))
    n_group: int = setting("expert_group_count", 1, least=0, only=(0, 1))
    rope_interleave: bool = setting(default=True, only=(True,))
    attention_bias: bool = setting(default=False, only=(False,))
    attention_temperature_scale: float = setting("attention.temperature_scale", 0.0, only=(0.0,))
    saved_untied = True

    @property
    def head_size(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def rotary_size(self) -> int:
        return self.qk_rope_head_dim

    @classmethod
    def from_gguf(cls, checkpoint: Checkpoint) -> Values:
        """llama.cpp and Ollama give the head-size keys opposite meanings, so the sizes come from the tensors."""
        heads, metadata = gguf_number(checkpoint, "attention.head_count") or 1, checkpoint.metadata
        queries = tensor_shape(checkpoint, "blk.0.attn_q_b.weight", "blk.0.attn_q.weight")[0]
        is_glm = metadata["general.architecture"] == "glm4moelite" or str(metadata.get("tokenizer.ggml.pre")) == "glm4"
        gating = gguf_number(checkpoint, "expert_gating_func") or (2 if is_glm else 1)
        values = super().from_gguf(checkpoint)
        return values | {
            "num_hidden_layers": gguf_number(checkpoint, "block_count")
            - gguf_number(checkpoint, "nextn_predict_layers"),
            "num_key_value_heads": heads,
            "head_dim": None,
            "partial_rotary_factor": 1.0,
            "qk_nope_head_dim": queries // heads - gguf_number(checkpoint, "rope.dimension_count"),
            "v_head_dim": tensor_shape(checkpoint, "blk.0.attn_output.weight", "blk.0.attn_out.weight")[1] // heads,
            # llama.cpp's converter counts no dense layers if config.json lists them, as transformers 5 does.
            "first_k_dense_replace": gguf_number(checkpoint, "leading_dense_block_count")
            or sum(f"blk.{index}.ffn_down.weight" in checkpoint.tensors for index in range(MAX_LAYERS)),
            "norm_topk_prob": values["norm_topk_prob"] or False,  # it writes this one only when true
            "scoring_func": {1: "softmax", 2: "sigmoid"}.get(gating, f"expert_gating_func {gating}"),
        }

    def saved(self) -> Values:
        values = super().saved()
        del values["head_dim"]  # transformers takes it for the rotated part
        if self.mlp_layer_types:
            values["first_k_dense_replace"] = self.mlp_layer_types.count("dense")
        # Left out, these would get the published model's values.
        return values | {"q_lora_rank": self.q_lora_rank or None, "n_shared_experts": self.n_shared_experts or None}

    def mlx_lm_lacks(self) -> str | None:
        return "a softmax router for GLM" if self.scoring_func == "softmax" else None


def build(config: Settings, binder: Binder) -> Decoder:
    norm, count = assembly.norms(config.hidden_size, config.rms_norm_eps), config.num_hidden_layers
    starts, turned = (config.qk_nope_head_dim, config.kv_lora_rank), config.qk_rope_head_dim
    rotary = Rotary(make_rope(config), tuple(Pairing(at + turned, turned // 2, at, interleaved=True) for at in starts))
    kinds = config.mlp_layer_types or ["dense"] * min(config.first_k_dense_replace, count)
    binder.ignore(Name(f"model.layers.{count}", f"blk.{count}"))  # predicts a second token, which we do not use

    def layer(index: int, weights: Binder) -> Layer:
        is_dense = kinds[index : index + 1] == ["dense"]
        mlp = assembly.dense_swiglu(weights, config) if is_dense else _experts(weights.within("mlp"), config)
        return assembly.layer(weights, norm, _attention(weights, config, rotary), mlp)

    layers = [layer(index, weights) for index, weights in enumerate(binder.layers(count))]
    return assembly.decoder(binder, config, layers, norm(binder, assembly.FINAL_NORM))


def _attention(layer: Binder, config: Settings, rotary: Rotary) -> LatentAttention:
    binder, planner = layer.within("self_attn"), layer.planner
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    entry_size, query_size = latent + config.qk_rope_head_dim, heads * config.head_size
    query_up = None
    if rank := config.q_lora_rank:
        query = assembly.projection(binder, Name("q_a_proj", "attn_q_a"), rank, hidden)
        query_norm = assembly.norms(rank, LATENT_NORM_EPS)(binder, Name("q_a_layernorm", "attn_q_a_norm"))
        query_up = (query_norm, planner.fused([binder.bind(Name("q_b_proj", "attn_q_b"), (query_size, rank))]))
    else:
        query = assembly.projection(binder, Name("q_proj", "attn_q"), query_size, hidden)
    entry = assembly.projection(binder, Name("kv_a_proj_with_mqa", "attn_kv_a_mqa"), entry_size, hidden)
    latent_norm = planner.vector([binder.bind(Name("kv_a_layernorm", "attn_kv_a_norm"), (latent,))], rows=1)
    key_up, value_up = _up_projections(binder, config)
    return LatentAttention(
        AttentionSpec(heads, 1, entry_size, config.head_size**-0.5, latent=latent),
        down=assembly.linear(binder, query, entry).weights,
        query_up=query_up,
        latent_norm=Norm(latent_norm, None, LATENT_NORM_EPS),
        key_up=planner.packed(key_up),
        value_up=planner.packed(value_up),
        output=assembly.linear(layer, assembly.projection(layer, assembly.OUTPUT, hidden, heads * config.v_head_dim)),
        rotary=rotary,
    )


def _up_projections(binder: Binder, config: Settings) -> tuple[Matrix, Matrix]:
    heads, latent = config.num_attention_heads, config.kv_lora_rank
    key_size, value_size = config.qk_nope_head_dim, config.v_head_dim
    if binder.stored(KEY_UP) or not binder.stored(JOINED_UP):
        binder.ignore(JOINED_UP)  # some files have both forms
        return binder.bind(KEY_UP, (heads, latent, key_size)), binder.bind(VALUE_UP, (heads, value_size, latent))
    size = key_size + value_size
    joined, starts = binder.find(JOINED_UP, (heads * size, latent)), range(0, heads * size, size)
    keys = stack([joined.take(range(start, start + key_size)).transposed() for start in starts])
    values = stack([joined.take(range(start + key_size, start + size)) for start in starts])
    return binder.keep(KEY_UP, keys), binder.keep(VALUE_UP, values)


def _experts(binder: Binder, config: Settings) -> Experts:
    count, hidden, width = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
    rule: Literal["sigmoid", "softmax"] = "sigmoid" if config.scoring_func == "sigmoid" else "softmax"
    bias, shared = None, []
    if rule == "sigmoid":
        bias_name = Name("gate.e_score_correction_bias", "exp_probs_b.bias|exp_probs_b")
        bias = binder.planner.vector([binder.saved_as(binder.bind(bias_name, (count,), ""), Layout(float32=True))])
    if config.n_shared_experts:
        shared_width = width * config.n_shared_experts
        shared = assembly.swiglu_parts(binder.within("shared_experts"), hidden, shared_width, gguf_ending="_shexp")
    routing = Routing(rule, config.num_experts_per_tok, config.norm_topk_prob, config.routed_scaling_factor, bias)
    return assembly.experts(binder, "gate", routing, assembly.expert_parts(binder, count, hidden, width), shared)
