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
