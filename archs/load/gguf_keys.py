"""Reading settings from a GGUF file's keys and tensors."""

from typing import Any

import numpy as np

from mlx_run.archs.load.values import MAX_CONTEXT, MAX_HEAD_SIZE, Values, checked
from mlx_run.errors import ModelFileError
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# As llama.cpp and Ollama name them.
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast|rope.scaling.beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow|rope.scaling.beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "mscale": "rope.scaling.mscale",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier|rope.scaling.mscale_all_dim",
}


def gguf_value(checkpoint: Checkpoint, key: str) -> Any:
    """`a|b` gives alternatives."""
    names = (f"{checkpoint.metadata['general.architecture']}.{each}" for each in key.split("|"))
    return next((checkpoint.metadata[name] for name in names if name in checkpoint.metadata), None)


def gguf_number(checkpoint: Checkpoint, key: str, kind: type = int) -> Any:
    """0 if it is absent."""
    value = gguf_value(checkpoint, key)
    return 0 if value is None else checked(value, kind, {"range": (0, MAX_CONTEXT)}, key)


def gguf_list(checkpoint: Checkpoint, key: str) -> tuple[int, ...]:
    """A whole number for each layer, or nothing if the file has no list."""
    value = gguf_value(checkpoint, key)
    if not isinstance(value, np.ndarray | list):
        return ()
    return checked(value * 1, tuple[int, ...], {}, key)  # type: ignore[no-any-return]


def tensor_shape(checkpoint: Checkpoint, *names: str) -> tuple[int, ...]:
    """Of the first of these matrices that the file has, for a setting that only a shape gives."""
    for name in names:
        if name in checkpoint.tensors and len(shape := checkpoint.tensors[name].shape) > 1:
            return shape
    raise ModelFileError(f"{checkpoint.path.name} lacks the matrix {names[0]}; download the model again.")


def gguf_rope_scaling(checkpoint: Checkpoint) -> Values | None:
    divisors, short, long = (_factors(checkpoint, name) for name in ROPE_TENSORS)
    if short or long:
        magnitude = gguf_number(checkpoint, "rope.scaling.attn_factor", float) or None
        return {"type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": magnitude}
    if divisors:  # Llama 3's scaling, worked out. LongRoPE with one list and no magnitude says the same.
        original = {"original_max_position_embeddings": gguf_number(checkpoint, "context_length"), "factor": 1.0}
        return {"type": "longrope", "short_factor": divisors, "long_factor": divisors, **original}
    factor = gguf_number(checkpoint, "rope.scaling.factor|rope.scale_linear", float)
    stated = gguf_value(checkpoint, "rope.scaling.type")
    kind = "linear" if stated is None else checked(stated, str, {}, "rope.scaling.type")
    if kind == "none" or (kind == "linear" and factor in (0, 1)):
        return None
    stated = {name: gguf_number(checkpoint, key, float) for name, key in _YARN_KEYS.items()}
    stated["original_max_position_embeddings"] = gguf_number(checkpoint, "rope.scaling.original_context_length")
    return {"type": kind, "factor": factor} | {name: value for name, value in stated.items() if value}


def _factors(checkpoint: Checkpoint, name: str) -> list[float]:
    tensor = checkpoint.tensors.get(name)
    if tensor is None or not tensor.nbytes:
        return []
    if len(tensor.shape) != 1 or tensor.columns > MAX_HEAD_SIZE or tensor.type.form is None:
        raise ModelFileError(f"{checkpoint.path.name} is damaged: {name} is not a list of factors. Download it again.")
    return Matrix.of(tensor).floats().tolist()  # type: ignore[no-any-return]


def hybrid_layers(checkpoint: Checkpoint, other: str) -> Values:
    """GGUF gives the layers that do not attend no key heads."""
    if not (heads := gguf_list(checkpoint, "attention.head_count_kv")):
        return {}
    return {"layer_types": ["full_attention" if count else other for count in heads], "num_key_value_heads": max(heads)}
