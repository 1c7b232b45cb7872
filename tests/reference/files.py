"""A case as files: a Hugging Face folder, or a GGUF file as llama.cpp's converter or Ollama lays it out.

Tensors are renamed by the `gguf` package's own table.
"""

import json
import math
import re
from dataclasses import dataclass

import gguf
import numpy as np
from reference.cases import CASES, OURS, weights_of
from safetensors.numpy import save_file
from support import tiny

# deepseek_v2 folders go to mlx-lm.
IN_FOLDERS = [name for name in OURS if name != "deepseek2-softmax"]
# llama.cpp has no Phi-3-small, and its converter drops what sets these variants apart.
NOT_IN_GGUF = ("phi3small", "mistral-window", "phimoe-two-magnitudes", "starcoder-erf", "qwen3moe-part-dense")
IN_GGUF = [name for name in OURS if not name.startswith(NOT_IN_GGUF)]

ARCHITECTURES = {
    "mistral": "llama",
    "gpt_bigcode": "starcoder",
    "glm4_moe_lite": "deepseek2",
    "deepseek_v2": "deepseek2",
    "qwen3_moe": "qwen3moe",
}
KEYS = {
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd",
    "block_count": "num_hidden_layers n_layer",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
EXPERT_PARTS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}


def write_folder(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: np.ascontiguousarray(values) for name, values in weights.items()}, folder / "model.safetensors")
    tiny.write_tokenizer(folder)
    return folder


def case_folder(folder, name, **settings):
    return write_folder(folder, CASES[name].config | settings, weights_of(name))


@dataclass
class Gguf:
    architecture: str
    keys: dict
    """Less the architecture, unless they start with "general."."""
    tensors: dict
    pre: str = "gpt-2"

    def write(self, path, quantise=None):
        """`quantise` gives the bytes and the type of each matrix that llama-quantize would touch, or None."""
        writer = gguf.GGUFWriter(path, self.architecture)
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
        for key, value in self.keys.items():
            adders[type(value)](key if key.startswith("general.") else f"{self.architecture}.{key}", value)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre)
        writer.add_token_list(tiny.TOKENS)
        writer.add_token_types([3 if token in tiny.SPECIALS else 1 for token in tiny.TOKENS])
        writer.add_token_merges([" ".join(pair) for pair in tiny.MERGES])
        writer.add_eos_token_id(2)
        writer.add_chat_template(tiny.TEMPLATE)
        for name, values in self.tensors.items():
            if values.ndim == 1 or "gate_inp" in name or "position_embd" in name:
                writer.add_tensor(name, values.astype(np.float32))
            elif quantise and (quantised := quantise(name, values)):
                writer.add_tensor(name, quantised[0], raw_dtype=quantised[1])
            else:
                writer.add_tensor(name, np.ascontiguousarray(values))
        tiny.finish_gguf(writer)
        return path


def in_type(kind):
    """A `quantise` for one of the types that the `gguf` package can write."""
    kind = gguf.GGMLQuantizationType[kind]
    return lambda name, values: (gguf.quantize(np.ascontiguousarray(values, np.float32), kind), kind)


def llama_cpp(name):
    config = CASES[name].config
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    keys = {key: config[each] for key, names in KEYS.items() for each in names.split() if config.get(each) is not None}
    file = Gguf(architecture, keys, _renamed(architecture, weights_of(name)))
    if finish := _FINISHES.get(architecture):
        finish(file, config)
    return file


def _renamed(architecture, weights):
    table = gguf.get_tensor_name_map(next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 8)
    tensors, experts = {}, {}
    for name, values in weights.items():
        if found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            stack = experts.setdefault(f"blk.{found[1]}.ffn_{EXPERT_PARTS[found[3]]}_exps.weight", {})
            stack[int(found[2])] = values
        elif found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.input_linear\.weight", name):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                tensors[f"blk.{found[1]}.ffn_{part}_exps.weight"] = half
        else:
            dotted = name.replace("e_score_correction_bias", "e_score_correction.bias")
            tensors[table.get_name(dotted, (".weight", ".bias"))] = values
    return tensors | {name: np.stack([stack[i] for i in sorted(stack)]) for name, stack in experts.items()}


def _llama(file, config):
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    file.keys["rope.dimension_count"] = size
    for name, values in file.tensors.items():
        if re.search(r"attn_[qk]\.", name):
            pairs = values.reshape(-1, 2, size // 2, *values.shape[1:])
            file.tensors[name] = pairs.swapaxes(1, 2).reshape(values.shape)
    scaling = config.get("rope_scaling", {})
    if scaling.get("type") == "linear":
        file.keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": scaling["factor"]}
    elif scaling:
        wavelengths = 2 * math.pi * config["rope_theta"] ** (np.arange(0, size, 2) / size)
        bounds = scaling["low_freq_factor"], scaling["high_freq_factor"]
        smooth = np.interp(scaling["original_max_position_embeddings"] / wavelengths, bounds, (0, 1))
        file.tensors["rope_freqs.weight"] = 1 / ((1 - smooth) / scaling["factor"] + smooth)


def _phi3(file, config):
    size = config["hidden_size"] // config["num_attention_heads"]
    file.keys["rope.dimension_count"] = int(size * config.get("partial_rotary_factor", 1))
    file.keys["attention.sliding_window"] = config.get("sliding_window", 0)
    if scaling := config.get("rope_scaling"):
        original = config["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / original
        file.keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(stretch) / math.log(original))
        file.tensors |= {f"rope_factors_{x}.weight": np.array(scaling[f"{x}_factor"]) for x in ("short", "long")}


def _starcoder(file, config):
    file.keys |= {"feed_forward_length": 4 * config["n_embd"], "attention.head_count_kv": 1}


def _deepseek2(file, config):
    heads, latent = config["num_attention_heads"], config["kv_lora_rank"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    file.pre = "glm4" if config["model_type"] == "glm4_moe_lite" else "gpt-2"
    file.keys |= {"expert_weights_norm": True} if config["norm_topk_prob"] else {}
    file.keys |= {
        "leading_dense_block_count": config.get("first_k_dense_replace", 0),
        "rope.dimension_count": rotary,
        "attention.head_count_kv": 1,
        "attention.key_length": latent + rotary,
        "attention.value_length": latent,
        "attention.key_length_mla": plain + rotary,
        "attention.value_length_mla": config["v_head_dim"],
    }
    for name in [name for name in file.tensors if "attn_kv_b" in name]:
        keys, values = np.split(file.tensors.pop(name).reshape(heads, -1, latent), [plain], axis=1)
        file.tensors |= {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): values}


_FINISHES = {
    "llama": _llama,
    "granitemoe": _llama,
    "phi3": _phi3,
    "phimoe": _phi3,
    "starcoder": _starcoder,
    "deepseek2": _deepseek2,
}
