"""The published models' settings, as far as they decide sizes, and random k-quant files of any size."""

import gguf
import numpy as np
from reference.cases import longrope
from support import tiny

from mlx_run.archs.families import FAMILIES


def _sizes(model_type, vocabulary, hidden, layers, heads, kv_heads, context, **more):
    names = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    sizes = dict(zip(names, (vocabulary, hidden, layers, heads, kv_heads), strict=True))
    return {"model_type": model_type, "max_position_embeddings": context, **sizes, **more}


def _long(pairs):
    return {"original_max_position_embeddings": 4096, "rope_scaling": longrope(pairs)}


PUBLISHED = {
    "Phi-3-mini-4k": _sizes("phi3", 32064, 3072, 32, 32, 32, 4096, intermediate_size=8192, sliding_window=2047),
    "Phi-4-mini": _sizes("phi3", 200064, 3072, 32, 24, 8, 131072, intermediate_size=8192, **_long(48))
    | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    "Phi-3-small-8k": _sizes("phi3small", 100352, 4096, 32, 32, 8, 8192, ff_intermediate_size=14336),
    "Phi-3.5-MoE": _sizes("phimoe", 32064, 4096, 32, 32, 8, 131072, intermediate_size=6400, **_long(64))
    | {"num_local_experts": 16, "num_experts_per_tok": 2, "attention_bias": True, "lm_head_bias": True},
    "SantaCoder": _sizes("gpt_bigcode", 49280, 2048, 24, 16, 1, 2048),
    "StarCoder": _sizes("gpt_bigcode", 49152, 6144, 40, 48, 1, 8192),
    "GLM-4.7-Flash": _sizes("glm4_moe_lite", 154880, 2048, 47, 20, 20, 202752, intermediate_size=10240)
    | {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
    | {"moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4},
}

# Where a block's float16 scales lie, and their ratio for weights that are centred on zero.
SCALES = {"Q3_K": {108: 1}, "Q4_K": {0: 1, 2: 7.5}, "Q6_K": {208: 1}, "Q5_0": {0: 1}}


def family_of(config):
    return next(family for family in FAMILIES if config["model_type"] in family.model_types)


def write_k_quant(path, config, recipe):
    """Random weights of a usual size, in about the mixture of types that llama-quantize gives Q3_K_S or Q4_K_M."""
    family, random = family_of(config), np.random.default_rng(0)
    settings, shapes = tiny.wanted_tensors(family.module, config, is_gguf=True)
    writer = tiny.gguf_writer(path, family.architectures[0], settings)
    for name, shape in shapes.items():
        if len(shape) == 1 or "gate_inp" in name:
            writer.add_tensor(name, tiny.random_tensor(random, name, shape))
            continue
        is_sensitive = name == "output.weight" or (recipe == "Q4_K_M" and ("ffn_down" in name or "attn_v." in name))
        kind = gguf.GGMLQuantizationType["Q5_0" if shape[-1] % 256 else "Q6_K" if is_sensitive else recipe[:4]]
        writer.add_tensor(name, _random_blocks(random, kind, shape), raw_dtype=kind)
    tiny.finish_gguf(writer)
    return path


def _random_blocks(random, kind, shape):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)

    def scaled(some, unit):
        for offset, ratio in SCALES[kind.name].items():
            some[:, offset : offset + 2] = np.array([unit * ratio], np.float16).view(np.uint8)
        return some

    spread = gguf.dequantize(scaled(blocks[:64], 1), kind).std()
    return scaled(blocks, shape[-1] ** -0.5 / spread).reshape(*shape[:-1], -1)
