"""A converted folder's config.json: our settings, spelled so that mlx-lm reads the same model from them."""

from collections import Counter

from mlx_run.app.convert.parameters import Parameters
from mlx_run.archs.load.blueprint import FORMAT, FORMAT_KEY, Blueprint
from mlx_run.archs.load.values import Values
from mlx_run.archs.ops.devices import dtype_name
from mlx_run.quant.forms import DENSE

_KEPT_FROM_SOURCE = ("bos_token_id", "pad_token_id")


def folder_config(blueprint: Blueprint, parameters: Parameters, stop_ids: list[int]) -> Values:
    values = {"model_type": blueprint.family.model_types[0]} | blueprint.config.saved()
    source = blueprint.checkpoint.metadata
    if source.get("model_type") == values["model_type"] and "architectures" in source:
        values["architectures"] = source["architectures"]
    values |= {name: source[name] for name in _KEPT_FROM_SOURCE if name in source}
    values |= {
        "tie_word_embeddings": parameters.is_tied,
        "eos_token_id": stop_ids,
        "dtype": dtype_name(blueprint.ops.dtype),
        FORMAT_KEY: FORMAT,
    }
    if quantisation := _quantisation(parameters):
        values["quantization"] = quantisation
    return values


def mlx_lm_caveat(blueprint: Blueprint) -> str | None:
    """A line for the user, if mlx-lm would not give this model's logits whatever we wrote."""
    if lack := blueprint.config.mlx_lm_lacks():
        return f"mlx-lm cannot load this model: it lacks {lack}. mlx-run runs it."
    if fault := blueprint.config.mlx_lm_fault():
        return f"mlx-lm runs this model wrongly, whatever the file: {fault}. mlx-run runs it rightly."
    return None


def _quantisation(parameters: Parameters) -> Values:
    """The commonest form, and then each module that has another."""
    forms = {name: each.form for name, each in parameters.by_name.items() if each.form != DENSE}
    if not forms:
        return {}
    [(usual, _)] = Counter(forms.values()).most_common(1)
    others = {name.removesuffix(".weight"): form.exported for name, form in forms.items() if form != usual}
    return (usual.exported or {}) | others
