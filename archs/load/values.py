"""Declaring a setting, and checking what a file says of it."""

from dataclasses import MISSING, field
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from mlx_run.errors import ModelFileError, UnsupportedError

Values = dict[str, Any]

MAX_LAYERS = 256
MAX_HEADS = 1024
MAX_EXPERTS = 512
MAX_HEAD_SIZE = 2048
MAX_WIDTH = 1 << 20
MAX_CONTEXT = 1 << 30


def setting(
    gguf: str | None = None,
    default: Any = MISSING,
    *,
    alias: str | None = None,
    least: int = 1,
    most: int = MAX_WIDTH,
    only: tuple[Any, ...] | None = None,
) -> Any:
    """A field with its GGUF key (less the architecture) and another config.json name.

    Whole numbers must lie in [least, most]. A value outside `only` is one that we would have to ignore.
    """
    return field(default=default, metadata={"gguf": gguf, "alias": alias, "range": (least, most), "only": only})


def checked(value: Any, annotation: Any, rules: Any, name: str) -> Any:
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    value = value.tolist() if isinstance(value, np.ndarray) and value.size <= MAX_LAYERS else value
    if isinstance(value, list) and len(value) <= MAX_LAYERS:
        if listed := next((kind for kind in kinds if get_origin(kind) is tuple), None):
            return tuple(checked(each, get_args(listed)[0], rules, name) for each in value)
        if value and value.count(value[0]) == len(value):  # the same for every layer
            value = value[0]
    kind = get_origin(kinds[0]) or kinds[0]
    if (kind is float and type(value) is int and abs(value) < 1e30) or (kind is bool and type(value) is int):
        value = kind(value)
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    least, most = rules.get("range", (0, MAX_WIDTH))
    shown = repr(value).partition("\n")[0][:40]
    if type(value) is not kind or (isinstance(value, float) and not abs(value) < 1e30):
        raise ModelFileError(f"The model's setting {name} is {shown}, not a valid {kind.__name__}; download it again.")
    if kind is int and not least <= value <= most:
        raise ModelFileError(f"The model's setting {name} is {shown}, outside the limits of {least} to {most:,}.")
    if (only := rules.get("only")) and value not in only:
        raise UnsupportedError(f"This model sets {name} to {shown}, which mlx-run lacks; choose another model.")
    return value


def renamed(values: Values, **new_names: str) -> Values:
    return {new_names.get(name, name): value for name, value in values.items()}
