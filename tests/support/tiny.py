"""Tiny random models of every family, with a byte-level tokenizer and a ChatML template.

The tensors are whatever the family asks for, so these models test behaviour; tests/reference tests the numbers.
"""

import json
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import mlx.core as mx
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlx_run.archs.load.binder import Binder
from mlx_run.archs.load.registry import FAMILIES
from mlx_run.archs.load.towers import text_model
from mlx_run.archs.ops.plain import Ops
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.repack.filling import Planner

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"]
TOKENS = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the"]
MERGES = [("t", "h"), ("th", "e")]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON = {
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "eos_token_id": 2,
}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 8 for i in range(8)],
    "long_factor": [1 + 3.0 * i for i in range(8)],
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
SHARED_EXPERT = {"moe_intermediate_size": 32, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}
WINDOWS = {"head_dim": 16, "sliding_window": 23, "sliding_window_pattern": 2, "tie_word_embeddings": False}
DELTA_NET = {"head_dim": 32, "full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
SETTINGS = {
    "llama": {},
    "granitemoe": EXPERTS | {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 1.5},
    "phi3": {"sliding_window": 23, "rope_scaling": LONGROPE, "original_max_position_embeddings": 64},
    "phimoe": EXPERTS
    | {"attention_bias": True, "lm_head_bias": True, "rope_scaling": LONGROPE, "original_max_position_embeddings": 64},
    "phi3small": {
        "ff_intermediate_size": 96,
        "gegelu_limit": 2.0,
        "dense_attention_every_n_layers": 2,
        "blocksparse_block_size": 8,
        "blocksparse_num_local_blocks": 2,
        "blocksparse_vert_stride": 3,
        "mup_embedding_multiplier": 1.5,
        "mup_width_multiplier": 2.0,
    },
    "starcoder": {"n_inner": 96},
    "glm": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 8,
        "v_head_dim": 32,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.8,
    },
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "mixtral": EXPERTS,
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 1.5},
    "mistral3": {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    "glm4moe": SHARED_EXPERT | {"attention_bias": True, "use_qk_norm": True},
    "qwen35": DELTA_NET,
    "qwen35moe": DELTA_NET
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "gemma3": WINDOWS | {"query_pre_attn_scalar": 16},
    "gemma4": WINDOWS
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}
    | {"num_kv_shared_layers": 1, "global_head_dim": 32, "hidden_size_per_layer_input": 32}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "final_logit_softcapping": 9.0},
    "gptoss": EXPERTS | {"sliding_window": 23, "rope_scaling": YARN | {"truncate": False}},
    "lfm2": {"full_attn_idxs": [1], "block_multiple_of": 32, "tie_word_embeddings": False},
}
FAMILY_NAMES = list(SETTINGS)


def write_tiny(folder, family="llama", format="safetensors", *, seed=0, edit=None, head=False, **settings):
    """Returns the folder, or the GGUF file in it. `edit` may change the dict of tensors before they are written.

    `head` adds a multi-token head, in a family that has one.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    entry = next(each for each in FAMILIES if each.module == family)
    values = COMMON | {"model_type": entry.model_types[0]} | SETTINGS[family] | settings
    config, shapes = wanted_tensors(family, values, format == "gguf", head)
    random = np.random.default_rng(seed)
    tensors = {name: random_tensor(random, name, shape) for name, shape in shapes.items()}
    if edit:
        edit(tensors)
    if format == "gguf":
        return write_gguf(folder / f"{family}.gguf", entry.architectures[0], config, tensors)
    (folder / "config.json").write_text(json.dumps(values))
    save_file(tensors, folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def wanted_tensors(family, values, is_gguf, head=False):
    """The family's settings for a config.json, and the name and shape of each tensor that it then needs."""
    module, ops = import_module(f"mlx_run.archs.families.{family}"), Ops(mx.float32)
    config = module.Settings.read(text_model(Checkpoint(Path(family), False, values, {})))
    binder = Binder(
        Checkpoint(Path(family), is_gguf, {"general.architecture": family}, {}), ops, lambda layer: Planner(ops)
    )
    module.build(config, binder)
    shapes = binder.ledger.missing | (binder.ledger.draft_head.missing if head else {})
    if is_gguf and family in ("qwen35", "qwen35moe", "gptoss", "glm4moe"):
        shapes = {name.replace("ffn_norm", "post_attention_norm"): shape for name, shape in shapes.items()}
    return config, shapes


def random_tensor(random, name, shape):
    values = random.standard_normal(shape, np.float32)
    if len(shape) > 1:
        return values * np.float32(shape[-1] ** -0.5)
    return -np.abs(values) if name.endswith("ssm_a") else values / 5 + name.endswith((".weight", "scale", "scalar"))


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(TOKENS)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def gguf_writer(path, architecture, config):
    """A writer that has the settings and the tokenizer, and no tensors yet."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture)
    keys = {declared.metadata.get("gguf"): getattr(config, declared.name) for declared in fields(config)}
    add_keys(writer, architecture, keys | {None: None} | other_keys(architecture, config))
    if architecture == "gemma4":
        pairs = config.global_head_dim // 2
        writer.add_tensor("rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype(np.float32))
    for kind in ("short", "long"):
        if factors := (getattr(config, "rope_scaling", None) or {}).get(f"{kind}_factor"):
            writer.add_tensor(f"rope_factors_{kind}.weight", np.array(factors, np.float32))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("glm4" if architecture == "deepseek2" else "gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([3 if token in SPECIALS else 1 for token in TOKENS])
    writer.add_token_merges([" ".join(pair) for pair in MERGES])
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)
    return writer


def add_keys(writer, architecture, keys):
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
    for key, value in keys.items():
        if value is not None:
            adders.get(type(value), writer.add_array)(
                key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}", value
            )


def other_keys(architecture, config):
    """What llama.cpp's converter writes beside the settings that it only renames."""
    scaling, size = getattr(config, "rope_scaling", None) or {}, config.head_size
    keys = {"attention.value_length": getattr(config, "head_dim", None)}
    if scaling.get("rope_type") == "yarn":
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", scaling["factor"]
        keys["rope.scaling.original_context_length"] = scaling["original_max_position_embeddings"]
        keys["rope.scaling.yarn_log_multiplier"] = scaling.get("mscale_all_dim")
        keys["attention.temperature_scale"] = scaling.get("llama_4_scaling_beta")
    if architecture in ("qwen35", "qwen35moe", "glm4moe"):
        keys["rope.dimension_count"] = config.rotary_size
    if architecture.startswith("qwen35"):
        keys["rope.dimension_sections"] = [config.rotary_size // 2 - 2, 1, 1, 0]
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
    if architecture == "gemma3":
        keys["attention.sliding_window_pattern"] = config.sliding_window_pattern
    if architecture == "gemma4":
        wide = config.for_global_layers
        keys["attention.sliding_window_pattern"], keys["feed_forward_length"] = config.slides, config.widths
        keys["attention.head_count_kv"] = [(config if slides else wide).kv_heads for slides in config.slides]
        keys |= {"attention.value_length": wide.head_size, "attention.value_length_swa": size}
        keys |= {"rope.dimension_count": wide.head_size, "rope.dimension_count_swa": size}
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if architecture == "lfm2":
        keys["attention.head_count_kv"] = [config.kv_heads * attends for attends in config.attends]
    return keys


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, architecture, config, tensors):
    writer = gguf_writer(path, architecture, config)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish_gguf(writer)
    return path
