"""A converted folder's config.json: our settings, spelled so that mlx-lm reads the same model from them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from mlx_run.app.convert.parameters import HEAD, Parameters
from mlx_run.archs.load.blueprint import FORMAT, FORMAT_KEY, Blueprint
from mlx_run.archs.load.rope_scaling import make_rope, scaling_type
from mlx_run.archs.load.settings import RotaryConfig, Values
from mlx_run.archs.ops.devices import dtype_name
from mlx_run.quant.forms import DENSE

_KEPT_FROM_SOURCE = ("architectures", "bos_token_id", "pad_token_id")
_PHI_FAULTS = {
    "phi3": "it ignores the sliding window, and always takes LongRoPE's long factors",
    "phimoe": "it always takes LongRoPE's long factors",
    "phi3small": "its sparse attention lets a prompt's tokens see later ones",
}


def folder_config(blueprint: Blueprint, parameters: Parameters, stop_ids: list[int]) -> Values:
    config, source = blueprint.config, blueprint.checkpoint.metadata
    values = {"model_type": blueprint.family.model_types[0], **asdict(config)}
    if isinstance(config, RotaryConfig):
        values |= {"num_key_value_heads": config.kv_heads, "head_dim": config.head_size}
        values["rope_scaling"] = _rope_scaling(config)
    values = {name: value for name, value in values.items() if value is not None}
    if respell := _RESPELLINGS.get(blueprint.family.module):
        respell(values, config)
    values |= {name: source[name] for name in _KEPT_FROM_SOURCE if name in source}
    values |= {
        "tie_word_embeddings": HEAD not in parameters.by_name,
        "eos_token_id": stop_ids,
        "dtype": dtype_name(blueprint.ops.dtype),
        FORMAT_KEY: FORMAT,
    }
    if quantisation := _quantisation(parameters):
        values["quantization"] = quantisation
    return values


def mlx_lm_caveat(blueprint: Blueprint) -> str | None:
    """A line for the user, if mlx-lm would not give this model's logits whatever we wrote."""
    family, settings = blueprint.family.module, asdict(blueprint.config)
    if lack := _what_mlx_lm_lacks(family, settings):
        return f"mlx-lm cannot load this model: it lacks {lack}. mlx-run runs it."
    if fault := _what_mlx_lm_gets_wrong(family, settings):
        return f"mlx-lm runs this model wrongly, whatever the file: {fault}. mlx-run runs it rightly."
    return None


def _what_mlx_lm_lacks(family: str, settings: Values) -> str | None:
    if settings.get("scoring_func") == "softmax":
        return "a softmax router for GLM"
    if family in ("qwen3", "qwen3moe") and settings["attention_bias"]:
        return "attention biases for Qwen3"
    if family == "phimoe" and not (settings["attention_bias"] and settings["lm_head_bias"]):
        return "Phi-3.5-MoE without biases"
    if family == "phi3small" and settings["blocksparse_block_size"] not in (32, 64):
        return "this size of sparse block"
    return None


def _what_mlx_lm_gets_wrong(family: str, settings: Values) -> str | None:
    if family in _PHI_FAULTS:
        return _PHI_FAULTS[family]
    if settings.get("sliding_window"):
        return "it ignores the sliding window"
    if settings.get("multi_query") is False:
        return "it takes the attention weights of a model without multi-query in another order"
    if family == "qwen3moe" and _rope_type(settings["rope_scaling"] or {}) != "default":
        return "it ignores the rope scaling"
    return None


def _quantisation(parameters: Parameters) -> Values:
    """The commonest form, and then each module that has another."""
    forms = {name: each.form for name, each in parameters.by_name.items() if each.form != DENSE}
    if not forms:
        return {}
    [(usual, _)] = Counter(forms.values()).most_common(1)
    others = {name.removesuffix(".weight"): form.exported for name, form in forms.items() if form != usual}
    return (usual.exported or {}) | others


def _rope_type(scaling: Values) -> str:
    return scaling_type(scaling, "longrope" if "long_factor" in scaling else "default")


def _rope_scaling(config: RotaryConfig) -> Values | None:
    scaling = {name: value for name, value in (config.rope_scaling or {}).items() if value is not None}
    if (name := _rope_type(scaling)) == "default":
        return None
    if name == "longrope":
        scaling.setdefault("original_max_position_embeddings", config.original_max_position_embeddings)
    if "factor" in scaling:
        scaling["factor"] = float(scaling["factor"])
    return scaling | {"type": name, "rope_type": name}


def _rename(values: Values, **new_names: str) -> None:
    values.update({new: values.pop(old) for old, new in new_names.items()})


def _llama(values: Values, config: Any) -> None:
    if config.sliding_window:
        values["model_type"] = "mistral"


def _phimoe(values: Values, config: Any) -> None:
    if (scaling := values.get("rope_scaling")) and scaling["type"] == "longrope":
        scaling["short_mscale"], scaling["long_mscale"] = make_rope(config).magnitudes.tolist()
        values["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]


def _phi3small(values: Values, config: Any) -> None:
    _rename(values, rope_theta="rope_embedding_base")


def _starcoder(values: Values, config: Any) -> None:
    values["n_inner"] = config.n_inner or 4 * config.hidden_size
    _rename(values, hidden_size="n_embd", num_hidden_layers="n_layer")
    _rename(values, num_attention_heads="n_head", max_position_embeddings="n_positions")


def _glm(values: Values, config: Any) -> None:
    del values["head_dim"]  # transformers takes it for the rotated part
    # Left out, these would get the published model's values.
    values |= {"q_lora_rank": config.q_lora_rank or None, "n_shared_experts": config.n_shared_experts or None}
    if config.mlp_layer_types:
        values["first_k_dense_replace"] = config.mlp_layer_types.count("dense")


def _qwen3moe(values: Values, config: Any) -> None:
    values.setdefault("mlp_only_layers", [])


_RESPELLINGS: dict[str, Callable[[Values, Any], None]] = {
    "llama": _llama,
    "phimoe": _phimoe,
    "phi3small": _phi3small,
    "starcoder": _starcoder,
    "glm": _glm,
    "qwen3moe": _qwen3moe,
}
