"""One run of a Metal kernel, as plain data."""

from typing import NamedTuple

import mlx.core as mx

LANES = 32


class Launch(NamedTuple):
    """The names are those in the `.metal` file. Only a model's fixed settings are compiled in; lengths are data."""

    source: str
    """The file's path in the package, without the suffix."""
    inputs: dict[str, mx.array | float | None]
    """One that is None is left out. Python numbers arrive as float or int scalars."""
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]]
    template: tuple[tuple[str, int | mx.Dtype], ...]
    threads: int
    groups: tuple[int, int]
    """Threadgroups along y and z."""
    header: str = ""
    """Declarations that the body needs, and that template values cannot express."""


def threads_for(work: int, most: int) -> int:
    """Whole SIMD groups, which the reductions need."""
    return min(most, max(1, -(-work // LANES)) * LANES)
