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
NOT_IN_GGUF = (
    "phi3small",
    "mistral-window",
    "mistral-each",
    "phimoe-two-magnitudes",
    "starcoder-erf",
    "qwen3moe-part-dense",
)
NOT_IN_GGUF += ("ministral", "granite4", "starcoder-squared-relu")
IN_GGUF = [name for name in OURS if not name.startswith(NOT_IN_GGUF)]

ARCHITECTURES = {
    "mistral": "llama",
    "gpt_bigcode": "starcoder",
    "glm4_moe_lite": "deepseek2",
    "deepseek_v2": "deepseek2",
    "qwen3_moe": "qwen3moe",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "glm4_moe": "glm4moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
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
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.scale": "attention_multiplier",
    "rope.freq_base": "rope_theta",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "rope.freq_base_swa": "rope_local_base_freq",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
}
YARN_KEYS = {"type": "rope_type", "factor": "factor", "original_context_length": "original_max_position_embeddings"}
YARN_KEYS |= {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}
YARN_KEYS |= {"yarn_log_multiplier": "mscale_all_dim"}
# What the converter renames before it looks in the table.
RESPELLINGS = {
    "e_score_correction_bias": "e_score_correction.bias",
    "dt_bias": "dt_proj.bias",
    "_proj_bias": "_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "sinks": "sinks.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "mtp.layers.0": "model.layers.2",
    **{f"model.layers.2.{name}": f"blk.2.nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    "model.layers.2.shared_head.norm": "blk.2.nextn.shared_head_norm",
    "mtp.fc": "blk.2.nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "blk.2.nextn.enorm",
    "mtp.pre_fc_norm_hidden": "blk.2.nextn.hnorm",
    "mtp.norm": "blk.2.nextn.shared_head_norm",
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
        tiny.add_keys(writer, self.architecture, self.keys)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre)
        writer.add_token_list(tiny.TOKENS)
        writer.add_token_types([3 if token in tiny.SPECIALS else 1 for token in tiny.TOKENS])
        writer.add_token_merges([" ".join(pair) for pair in tiny.MERGES])
        writer.add_eos_token_id(2)
        writer.add_chat_template(tiny.TEMPLATE)
        for name, values in self.tensors.items():
            if values.ndim == 1 or re.search(r"gate_inp|position_embd|conv1d|conv\.conv|\.bias", name):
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
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if scaling.get("rope_type") in ("yarn", "linear"):
        keys |= {f"rope.scaling.{key}": scaling[each] for key, each in YARN_KEYS.items() if each in scaling}
    if CASES[name].head:
        keys |= {"block_count": 3, "nextn_predict_layers": 1}
    if finish := _FINISHES.get(architecture):
        finish(file, config)
    return file


def _renamed(architecture, weights):
    table = gguf.get_tensor_name_map(next(a for a, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 64)
    tensors, experts = {}, {}
    for name, values in weights.items():
        for old, new in RESPELLINGS.items():
            name = name.replace(old, new)
        name += ".weight" * name.endswith("_proj")
        if found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            stack = experts.setdefault(f"blk.{found[1]}.ffn_{EXPERT_PARTS[found[3]]}_exps.weight", {})
            stack[int(found[2])] = values
        elif found := re.fullmatch(r"model\.layers\.(\d+)\.(?:mlp\.)?experts\.(\w+)_proj\.(\w+)", name):
            tensors[f"blk.{found[1]}.ffn_{found[2]}_exps.{found[3]}"] = values
        elif found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.input_linear\.weight", name):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                tensors[f"blk.{found[1]}.ffn_{part}_exps.weight"] = half
        else:
            tensors[name if "nextn" in name else table.get_name(name, (".weight", ".bias", ".scale"))] = values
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
    elif scaling.get("rope_type") == "llama3":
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
    if "rope.scaling.yarn_log_multiplier" in file.keys:
        file.keys["rope.scaling.yarn_log_multiplier"] *= 0.1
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


def _mistral3(file, config):
    _llama(file, config)
    rope = config["rope_parameters"]
    file.keys |= {"rope.freq_base": rope["rope_theta"], "attention.temperature_scale": rope["llama_4_scaling_beta"]}


def _glm4moe(file, config):
    file.keys |= {"expert_weights_norm": True, "leading_dense_block_count": 1, "expert_gating_func": 2}
    file.keys["rope.dimension_count"] = config["head_dim"] // 2


def _add_ones(file):
    for name, values in file.tensors.items():
        if name.endswith("norm.weight") and "ssm_norm" not in name:
            file.tensors[name] = values.astype(np.float32) + 1


def _qwen35(file, config):
    keys, size, tensors = config["linear_num_key_heads"], config["linear_key_head_dim"], file.tensors
    file.keys["rope.dimension_count"] = config["head_dim"] // 4
    _add_ones(file)
    tensors["blk.0.ssm_a"] = -np.exp(tensors["blk.0.ssm_a"].astype(np.float32))
    tensors["blk.0.ssm_conv1d.weight"] = tensors["blk.0.ssm_conv1d.weight"].squeeze()
    if file.architecture == "qwen3next":
        grouped = tensors.pop("blk.0.ssm_in.weight").reshape(keys, -1, config["hidden_size"])
        parts = np.split(grouped, [size, 2 * size, grouped.shape[1] // 2 + size], axis=1)
        *qkv, tensors["blk.0.attn_gate.weight"] = (part.reshape(-1, part.shape[-1]) for part in parts)
        tensors["blk.0.attn_qkv.weight"] = np.concatenate(qkv)
        return

    def tiled(values, first=0):
        heads = values[first:].reshape(keys, config["linear_num_value_heads"] // keys, -1)
        return np.concatenate([values[:first], heads.swapaxes(0, 1).reshape(values[first:].shape)])

    for name in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"):
        tensors[f"blk.0.{name}"] = tiled(tensors[f"blk.0.{name}"])
    for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
        tensors[f"blk.0.{name}"] = tiled(tensors[f"blk.0.{name}"], 2 * keys * size)
    tensors["blk.0.ssm_out.weight"] = tiled(tensors["blk.0.ssm_out.weight"].T).T


def _gemma3(file, config):
    _add_ones(file)
    file.keys["attention.sliding_window"] = config["sliding_window"]
    if config["sliding_window_pattern"] != 6:
        file.keys["attention.sliding_window_pattern"] = config["sliding_window_pattern"]


def _gemma4(file, config):
    slides, pairs = [kind == "sliding_attention" for kind in config["layer_types"]], config["global_head_dim"] // 2
    heads = config["num_key_value_heads"]
    file.tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    file.keys |= {
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": slides,
        "attention.key_length": config["global_head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [
            heads if each else config.get("num_global_key_value_heads", heads) for each in slides
        ],
        "feed_forward_length": [len(file.tensors[f"blk.{index}.ffn_up.weight"]) for index in range(len(slides))],
        "rope.freq_base": config["rope_parameters"]["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
    }


def _gptoss(file, config):
    file.keys["attention.sliding_window"] = config["sliding_window"]
    for name in [name for name in file.tensors if "_exps" in name]:
        values = file.tensors.pop(name)
        values = values.swapaxes(1, 2) if values.ndim == 3 else values
        halves = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in name else {"": values}
        file.tensors |= {name.replace("gate_up", part): half for part, half in halves.items()}


def _lfm2(file, config):
    file.keys["attention.head_count_kv"] = [
        config["num_key_value_heads"] * (x != "conv") for x in config["layer_types"]
    ]
    file.tensors = {name: values.squeeze() for name, values in file.tensors.items()}


_FINISHES = {
    **dict.fromkeys(["llama", "granite", "granitemoe"], _llama),
    **dict.fromkeys(["phi3", "phimoe"], _phi3),
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], _qwen35),
    "starcoder": _starcoder,
    "deepseek2": _deepseek2,
    "mistral3": _mistral3,
    "glm4moe": _glm4moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gptoss,
    "lfm2": _lfm2,
}
