"""The models whose logits are committed in expected/, and their weights, which come from a seed.

Nothing here knows mlx-run: the tensors' names and shapes are those that transformers saved.
"""

import json
import zlib
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

EXPECTED = Path(__file__).with_name("expected")
VOCABULARY = 264
# An error anywhere in a model shows in every column, so few are kept.
KEPT = np.s_[-64:, 8:16]


@dataclass(frozen=True)
class Case:
    config: dict
    lengths: tuple[int, ...] = (48,)
    boosts: dict[str, float] = field(default_factory=dict)
    """Factors for the tensors whose names hold the key."""
    head: str | None = None
    """Where a multi-token head's layer lies."""


def longrope(pairs, **more):
    factors = {"short_factor": [1 + i / 8 for i in range(pairs)], "long_factor": [1 + 3.0 * i for i in range(pairs)]}
    return {"type": "longrope", **factors, **more}


BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "pad_token_id": None,
}
LLAMA = BASE | {"model_type": "llama"}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64}
PHI3 = BASE | {"model_type": "phi3", "original_max_position_embeddings": 1024}
PHIMOE = BASE | MIXTURE | {"model_type": "phimoe", "attention_bias": True, "lm_head_bias": True}
PHIMOE |= {"router_jitter_noise": 0.01, "original_max_position_embeddings": 32}
PHI3SMALL = {
    "model_type": "phi3small",
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "ff_intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "layer_norm_epsilon": 1e-5,
    "attention_bias": False,
    "hidden_act": "gegelu",
    "gegelu_limit": 1.5,
    "rope_embedding_base": 1000,
    "rope_position_scale": 1.0,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 4.0,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 32,
    "blocksparse_num_local_blocks": 2,
    "blocksparse_vert_stride": 3,
    "blocksparse_homo_head_pattern": False,
    "eos_token_id": 2,
}
SMALL_BLOCKS = PHI3SMALL | {"blocksparse_block_size": 4}
PHI3SMALL_128K = SMALL_BLOCKS | {"original_max_position_embeddings": 32, "rope_position_scale": 0.5}
STARCODER = {
    "model_type": "gpt_bigcode",
    "vocab_size": VOCABULARY,
    "n_embd": 64,
    "n_inner": 128,
    "n_layer": 2,
    "n_head": 4,
    "n_positions": 96,
    "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_pytorch_tanh",
    "multi_query": True,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
GLM = BASE | {
    "model_type": "glm4_moe_lite",
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.8,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
QWEN3 = BASE | {"model_type": "qwen3", "head_dim": 32}
QWEN3MOE = QWEN3 | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
QWEN3MOE |= {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
BOTH_REGIMES = (32, 33)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING, FULL = "sliding_attention", "full_attention"
QWEN35 = BASE | {
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GATED_SHARED = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GATED_SHARED |= {"shared_expert_intermediate_size": 32}
GEMMA = BASE | {"head_dim": 16, "sliding_window": 11, "tie_word_embeddings": True}
GEMMA3 = GEMMA | {"model_type": "gemma3_text", "query_pre_attn_scalar": 16, "rope_local_base_freq": 100.0}
GEMMA3 |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA4 = {name: value for name, value in GEMMA.items() if name != "rope_theta"} | {
    "model_type": "gemma4_text",
    "global_head_dim": 32,
    "final_logit_softcapping": 4.0,
    "layer_types": [SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
GLM4MOE = {name: value for name, value in GLM.items() if "lora" not in name and "_head_dim" not in name}
GLM4MOE |= {"model_type": "glm4_moe", "num_key_value_heads": 2, "head_dim": 32, "partial_rotary_factor": 0.5}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.125, "residual_multiplier": 0.6}
MULTIPLIERS |= {"logits_scaling": 6.0, "tie_word_embeddings": True, "attention_bias": False}

OURS = {
    "llama": Case(LLAMA),
    "llama-biased-tied": Case(LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": Case(LLAMA | {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-3": Case(LLAMA | {"rope_scaling": LLAMA3_ROPE}),
    "mistral-window": Case(BASE | {"model_type": "mistral", "sliding_window": 11}, (48, 600)),
    "mistral-wide-heads": Case(BASE | {"model_type": "mistral", "sliding_window": None, "head_dim": 32}),
    "granitemoe": Case(BASE | MIXTURE | MULTIPLIERS | {"model_type": "granitemoe"}),
    "phi3-window": Case(PHI3 | {"sliding_window": 11}),
    "phi3-longrope": Case(PHI3 | {"original_max_position_embeddings": 32, "rope_scaling": longrope(8)}, BOTH_REGIMES),
    "phi4-mini": Case(
        PHI3
        | {"original_max_position_embeddings": 32, "rope_scaling": longrope(6)}
        | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
        BOTH_REGIMES,
    ),
    "phimoe": Case(
        PHIMOE
        | {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "sliding_window": 131072}
        | {
            "rope_scaling": longrope(
                8, short_mscale=1.243163121016122, long_mscale=1.243163121016122, original_max_position_embeddings=4096
            )
        }
    ),
    "phimoe-two-magnitudes": Case(
        PHIMOE
        | {"router_jitter_noise": 0.2}
        | {"rope_scaling": longrope(8, short_mscale=1.1, long_mscale=1.3, original_max_position_embeddings=32)},
        BOTH_REGIMES,
    ),
    "phi3small": Case(PHI3SMALL, (48, 600)),
    "phi3small-merged": Case(SMALL_BLOCKS | {"num_hidden_layers": 5, "dense_attention_every_n_layers": 3}),
    "phi3small-same-heads": Case(SMALL_BLOCKS | {"blocksparse_homo_head_pattern": True, "rope_position_scale": 0.25}),
    "phi3small-wide-stride": Case(SMALL_BLOCKS | {"blocksparse_vert_stride": 8, "mup_use_scaling": False}),
    "phi3small-nulls": Case(
        SMALL_BLOCKS | dict.fromkeys(["dense_attention_every_n_layers", "gegelu_limit", "mup_embedding_multiplier"])
    ),
    "phi3small-128k": Case(PHI3SMALL_128K | {"rope_scaling": longrope(8, type="su")}, BOTH_REGIMES),
    "phi3small-128k-magnitudes": Case(
        PHI3SMALL_128K | {"rope_scaling": longrope(8, type="su", short_mscale=1.1, long_mscale=1.3)}, BOTH_REGIMES
    ),
    "phi3small-dummies": Case(SMALL_BLOCKS | {"vocab_size": 100352, "hidden_size": 32}, (9,)),
    "starcoder": Case(STARCODER, (48, 96)),
    "starcoder-erf": Case(STARCODER | {"activation_function": "gelu", "tie_word_embeddings": False}),
    "starcoder-many-keys": Case(STARCODER | {"multi_query": False, "n_inner": None}),
    "glm": Case(GLM, (48, 600)),
    "glm-lite": Case(GLM | {"q_lora_rank": None, "n_shared_experts": 2, "norm_topk_prob": False}),
    "glm-two-dense": Case(
        {name: value for name, value in GLM.items() if name != "first_k_dense_replace"}
        | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"], "tie_word_embeddings": True}
    ),
    "deepseek2-softmax": Case(
        GLM | {"model_type": "deepseek_v2", "norm_topk_prob": False, "topk_method": "greedy", "rms_norm_eps": 1e-6}
    ),
    "qwen2": Case(BASE | {"model_type": "qwen2", "sliding_window": 11, "use_sliding_window": False}),
    "qwen3": Case(QWEN3 | {"tie_word_embeddings": True}),
    "qwen3-biased": Case(QWEN3 | {"attention_bias": True}),
    "qwen3moe": Case(QWEN3MOE),
    "qwen3moe-part-dense": Case(QWEN3MOE | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3-yarn": Case(QWEN3 | {"rope_scaling": YARN}),
    "llama-yarn-tuned": Case(
        LLAMA | {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "attention_factor": 1.3}}
    ),
    "glm-yarn": Case(GLM | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
    "glm-head": Case(GLM, head="model.layers.2"),
    "ministral-some-windows": Case(
        BASE | {"model_type": "ministral", "head_dim": 16, "sliding_window": 11, "layer_types": [FULL, SLIDING]}
    ),
    "mistral-each-window": Case(BASE | {"model_type": "mistral", "num_hidden_layers": 3, "sliding_window": [5, 17, 9]}),
    "starcoder-squared-relu": Case(STARCODER | {"activation_function": "relu2"}),
    "mistral3": Case(
        BASE
        | {"model_type": "ministral3", "head_dim": 32, "sliding_window": None}
        | {
            "rope_parameters": YARN
            | {"factor": 64.0, "original_max_position_embeddings": 16, "rope_theta": 5000.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
        }
    ),
    "mixtral": Case(BASE | MIXTURE | {"model_type": "mixtral"}),
    "granite": Case(BASE | MULTIPLIERS | {"model_type": "granite"}),
    "granite4": Case(
        BASE
        | MULTIPLIERS
        | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
    ),
    "glm4moe": Case(GLM4MOE | {"attention_bias": True, "use_qk_norm": True}, head="model.layers.2"),
    "qwen35": Case(QWEN35 | {"tie_word_embeddings": True}, (48, 600), head="mtp.layers.0"),
    "qwen35moe": Case(QWEN35 | GATED_SHARED | {"model_type": "qwen3_5_moe_text"}, head="mtp.layers.0"),
    "qwen3next": Case(QWEN35 | GATED_SHARED | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 64}),
    "gemma3": Case(GEMMA3, (48, 600)),
    "gemma3-27b": Case(
        GEMMA3
        | {"num_hidden_layers": 62, "sliding_window_pattern": 6, "hidden_size": 32, "intermediate_size": 32}
        | {
            "query_pre_attn_scalar": 8,
            "rope_local_base_freq": 1e4,
            "rope_theta": 1e6,
            "max_position_embeddings": 131072,
        },
        boosts={"embed_tokens": 64},
    ),
    "gemma4": Case(
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "use_double_wide_mlp": True}
    ),
    "gemma4-moe": Case(
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
        | {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32}
    ),
    "gptoss": Case(
        BASE
        | MIXTURE
        | {"model_type": "gpt_oss", "head_dim": 32, "sliding_window": 11, "intermediate_size": 32}
        | {"rope_scaling": YARN | {"truncate": False}},
        boosts={"gate_up_proj": 4},
    ),
    "lfm2": Case(
        {name: value for name, value in BASE.items() if name != "rms_norm_eps"}
        | {"model_type": "lfm2", "num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "norm_eps": 1e-5}
        | {"intermediate_size": 130, "block_multiple_of": 32, "tie_word_embeddings": True}
    ),
}
PAST_FLOAT16 = {"gate_proj": 512, "up_proj": 512}
OVERFLOWING = {"llama-overflow": Case(LLAMA, boosts=PAST_FLOAT16), "glm-overflow": Case(GLM, boosts=PAST_FLOAT16)}
OVERFLOWING["gemma3-overflow"] = Case(GEMMA3, boosts=PAST_FLOAT16 | {"post_feedforward": 40000})
OVERFLOWING["gemma4-overflow"] = Case(OURS["gemma4-moe"].config, boosts=PAST_FLOAT16 | {"gate_up_proj": 512})
FOREIGN = {
    "starcoder2": Case(BASE | {"model_type": "starcoder2", "norm_epsilon": 1e-5, "hidden_act": "gelu"}),
    "olmo3": Case(
        BASE | {"model_type": "olmo3", "rope_theta": 5e5, "sliding_window": 11, "layer_types": [SLIDING, FULL]}
    ),
    "mamba": Case(
        {"model_type": "mamba", "vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 128}
        | {"num_hidden_layers": 2, "state_size": 8, "conv_kernel": 4, "time_step_rank": 4}
        | {"use_bias": False, "use_conv_bias": True, "tie_word_embeddings": True, "eos_token_id": 2}
    ),
}
CASES = OURS | OVERFLOWING | FOREIGN


def token_ids(length):
    return np.random.RandomState(0).randint(6, VOCABULARY, length).tolist()


def seeded_weights(case, shapes):
    """float16, so that an F16 file holds them exactly. `RandomState`, because NumPy never changes its stream."""
    weights = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        values = values * shape[-1] ** -0.5 if shape[1:] else values / 5 + name.endswith((".weight", "scale", "scalar"))
        boost = next((factor for part, factor in case.boosts.items() if part in name), 1)
        weights[name] = (values * boost).astype(np.float16)
    return weights


@cache
def _recorded(name):
    with np.load(EXPECTED / f"{name}.npz") as file:
        return dict(file)


def weights_of(name):
    return seeded_weights(CASES[name], json.loads(_recorded(name)["shapes"].item()))


def resaved_config(name):
    """config.json as transformers 5 writes it."""
    return json.loads(_recorded(name)["config"].item())


def expected_logits(name, length):
    return _recorded(name)[f"logits_{length}"]


def expected_drafts(name):
    """The multi-token head's logits. Row i has seen tokens up to i + 1 of `token_ids(48)`."""
    return _recorded(name)["drafts"]
