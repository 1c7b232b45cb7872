"""The published models' settings, as far as they decide sizes, and random k-quant files of any size."""

import math
import os

import gguf
import numpy as np
from reference.cases import longrope
from support import tiny

from mlx_run.archs.load.registry import FAMILIES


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
    "Qwen3.5-27B": _sizes("qwen3_5", 248320, 5120, 64, 24, 4, 262144, intermediate_size=17408, head_dim=256)
    | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "Gemma-4-26B-A4B": _sizes("gemma4", 262144, 2816, 30, 16, 8, 262144, intermediate_size=2112, sliding_window=1024)
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss-20b": _sizes("gpt_oss", 201088, 2880, 24, 64, 8, 131072, intermediate_size=2880, head_dim=64)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
}

# Where a block's float16 scales lie, and their ratio for weights that are centred on zero.
SCALES = {"Q3_K": {108: 1}, "Q4_K": {0: 1, 2: 7.5}, "Q5_K": {0: 1, 2: 15.5}, "Q6_K": {208: 1}}
NARROW_ROWS = {"Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
SCALES |= {"Q4_0": {0: 1}, "Q5_0": {0: 1}, "Q5_1": {0: 1, 2: -15.5}, "Q8_0": {0: 1}}


def family_of(config):
    return next(family for family in FAMILIES if config["model_type"] in family.model_types)


def k_quant_type(name, shape, recipe, layers, architecture):
    """The type that llama-quantize gives a tensor in Q3_K_S or Q4_K_M."""
    if len(shape) == 1 or "gate_inp" in name or "conv1d" in name or name.endswith(".bias"):
        return "F32"
    if name.endswith("_exps.weight") and architecture == "gpt-oss":  # which it is published in, and stays in
        return "MXFP4"
    layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
    has_more_bits = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    kind = recipe[:4]
    if name == "output.weight" or (kind == "Q4_K" and has_more_bits and ("ffn_down" in name or "attn_v." in name)):
        kind = "Q6_K"
    elif kind == "Q4_K" and "attn_qkv" in name:
        kind = "Q5_K"
    return NARROW_ROWS[kind] if shape[-1] % 256 else kind


def write_k_quant(path, config, recipe, is_hollow=False):
    """Random weights of a usual size. A hollow file has only a header, and takes no room."""
    family, random = family_of(config), np.random.default_rng(0)
    settings, shapes = tiny.wanted_tensors(family.module, config, is_gguf=True)
    writer = tiny.gguf_writer(path, family.architectures[0], settings)
    for name, shape in shapes.items():
        stored = k_quant_type(name, shape, recipe, settings.num_hidden_layers, family.architectures[0])
        kind = gguf.GGMLQuantizationType[stored]
        if is_hollow:
            writer.add_tensor(name, _Hole(gguf.quant_shape_to_byte_shape(shape, kind)), raw_dtype=kind)
        elif kind.name == "F32":
            writer.add_tensor(name, tiny.random_tensor(random, name, shape))
        else:
            writer.add_tensor(name, _random_blocks(random, kind, shape), raw_dtype=kind)
    tiny.finish_gguf(writer)
    return path


class _Hole:
    """Stands for a tensor's bytes, and leaves a hole in the file where they would be."""

    dtype = np.dtype(np.uint8)

    def __init__(self, shape):
        self.shape, self.nbytes = shape, math.prod(shape)

    def tofile(self, file):
        file.truncate(file.seek(self.nbytes, os.SEEK_CUR))


def _random_blocks(random, kind, shape):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (np.prod(shape) // weights, size), np.uint8)
    if kind.name == "MXFP4":  # its values are about 3 times a power of two
        blocks[:, 0] = 127 + round(math.log2(shape[-1] ** -0.5 / 3))
        return blocks.reshape(*shape[:-1], -1)

    def scaled(some, unit):
        for offset, ratio in SCALES[kind.name].items():
            some[:, offset : offset + 2] = np.array([unit * ratio], np.float16).view(np.uint8)
        return some

    spread = gguf.dequantize(scaled(blocks[:64], 1), kind).std()
    return scaled(blocks, shape[-1] ** -0.5 / spread).reshape(*shape[:-1], -1)
