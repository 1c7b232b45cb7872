"""The settings of published models, as far as they decide the work of a token."""

import json


def longrope(pairs, **more):
    factors = {"short_factor": [1.0] * pairs, "long_factor": [2.0] * pairs}
    scaling = {"type": "longrope", "original_max_position_embeddings": 4096, **factors, **more}
    return {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "rope_scaling": scaling}


def settings(text):
    return {key: json.loads(value) for key, value in (pair.split("=") for pair in text.split())}


PHI = settings("vocab_size=32064 num_hidden_layers=32 num_attention_heads=32 rms_norm_eps=1e-5 rope_theta=10000.0")
PHI3 = PHI | settings('model_type="phi3" hidden_size=3072 intermediate_size=8192 num_key_value_heads=32')
STARCODER = settings('model_type="gpt_bigcode" vocab_size=49152 n_positions=8192 multi_query=true')
PHIMOE = PHI | settings("""model_type="phimoe" hidden_size=4096 intermediate_size=6400 num_key_value_heads=8
    num_local_experts=16 num_experts_per_tok=2 attention_bias=true lm_head_bias=true""")
MODELS = {
    "Phi-3-mini-4k": PHI3 | settings("max_position_embeddings=4096 sliding_window=2047"),
    "Phi-3.5-mini": PHI3 | longrope(48),
    "StarCoderBase-1B": STARCODER | settings("n_embd=2048 n_head=16 n_inner=8192 n_layer=24"),
    "StarCoder-15B": STARCODER | settings("n_embd=6144 n_head=48 n_inner=24576 n_layer=40"),
    "Llama-3-8B": settings("""model_type="llama" vocab_size=128256 num_hidden_layers=32 hidden_size=4096
        intermediate_size=14336 num_attention_heads=32 num_key_value_heads=8 rms_norm_eps=1e-5 rope_theta=500000.0
        max_position_embeddings=8192 tie_word_embeddings=false"""),
    "Phi-3.5-MoE": PHIMOE | longrope(64, short_mscale=1.243163, long_mscale=1.243163),
    "GLM-4.7-Flash": settings("""model_type="glm4_moe_lite" vocab_size=154880 num_hidden_layers=47 hidden_size=2048
        intermediate_size=10240 num_attention_heads=20 num_key_value_heads=20 q_lora_rank=768 kv_lora_rank=512
        qk_nope_head_dim=192 qk_rope_head_dim=64 v_head_dim=256 first_k_dense_replace=1 moe_intermediate_size=1536
        n_routed_experts=64 n_shared_experts=1 num_experts_per_tok=4 routed_scaling_factor=1.8 norm_topk_prob=true
        rms_norm_eps=1e-5 rope_theta=1000000.0 max_position_embeddings=202752"""),
}


def qwen35(model_type, text):
    shared = settings("""vocab_size=248320 head_dim=256 full_attention_interval=4 linear_conv_kernel_dim=4
        linear_key_head_dim=128 linear_value_head_dim=128 linear_num_key_heads=16 rms_norm_eps=1e-6
        max_position_embeddings=262144 tie_word_embeddings=false""")
    rope = settings('rope_type="default" rope_theta=1e7 partial_rotary_factor=0.25 mrope_section=[11,11,10]')
    text = {"model_type": f"{model_type}_text", "rope_parameters": rope} | shared | settings(text)
    return {"model_type": model_type, "text_config": text}


def layer_types(layers, period):
    return {"layer_types": ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)]}


GEMMA4 = settings("""model_type="gemma4_text" vocab_size=262144 num_hidden_layers=30 hidden_size=2816
    intermediate_size=2112 num_attention_heads=16 num_key_value_heads=8 num_global_key_value_heads=2 head_dim=256
    global_head_dim=512 attention_k_eq_v=true sliding_window=1024 enable_moe_block=true num_experts=128 top_k_experts=8
    moe_intermediate_size=704 hidden_size_per_layer_input=0 num_kv_shared_layers=0 use_double_wide_mlp=false
    final_logit_softcapping=30.0 rms_norm_eps=1e-6 max_position_embeddings=262144 tie_word_embeddings=true""")
GEMMA4["rope_parameters"] = {
    "full_attention": settings('rope_type="proportional" rope_theta=1e6 partial_rotary_factor=0.25'),
    "sliding_attention": settings('rope_type="default" rope_theta=1e4'),
}
GPT_OSS = settings("""model_type="gpt_oss" vocab_size=201088 num_hidden_layers=24 hidden_size=2880 head_dim=64
    intermediate_size=2880 num_attention_heads=64 num_key_value_heads=8 num_local_experts=32 num_experts_per_tok=4
    sliding_window=128 attention_bias=true swiglu_limit=7.0 rms_norm_eps=1e-5 rope_theta=150000
    max_position_embeddings=131072 tie_word_embeddings=false""")
GPT_OSS["rope_scaling"] = settings('rope_type="yarn" factor=32.0 original_max_position_embeddings=4096 truncate=false')
MODELS |= {
    "Qwen3.5-35B-A3B": qwen35(
        "qwen3_5_moe",
        """num_hidden_layers=40 hidden_size=2048 num_attention_heads=16 num_key_value_heads=2 linear_num_value_heads=32
        num_experts=256 num_experts_per_tok=8 moe_intermediate_size=512 shared_expert_intermediate_size=512""",
    ),
    "Qwen3.5-27B": qwen35(
        "qwen3_5",
        """num_hidden_layers=64 hidden_size=5120 num_attention_heads=24 num_key_value_heads=4 linear_num_value_heads=48
        intermediate_size=17408""",
    ),
    "gemma-4-26B-A4B": {"model_type": "gemma4", "text_config": GEMMA4 | layer_types(30, 6)},
    "gpt-oss-20b": GPT_OSS | layer_types(24, 2),
}
