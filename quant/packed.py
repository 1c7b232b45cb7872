"""The one type of weight matrix."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.forms import Form


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix [outputs, inputs], or a stack of them, in the arrays that its form lays down.

    A dense matrix has its values in `codes`. The true weights are `factor` times what the arrays say.
    """

    form: Form
    codes: mx.array
    scaling: tuple[mx.array, ...] = ()
    factor: float = 1.0

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.form.columns(self.codes))

    @cached_property
    def arrays(self) -> list[mx.array]:
        return [self.codes, *self.scaling]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def __getitem__(self, which: slice) -> "Packed":
        """Some matrices of a stack, or some rows of a matrix."""
        return Packed(self.form, self.codes[which], tuple(array[which] for array in self.scaling), self.factor)


Fused = tuple[Packed, ...]
"""Matrices over the same input whose outputs lie side by side. Neighbours of one form are already one matrix."""


def host_bytes(array: mx.array) -> NDArray[Any]:
    """The memory of a contiguous array, writable and not copied. Bytes, because NumPy has no bfloat16."""
    return np.frombuffer(array, np.uint8)  # type: ignore[call-overload, no-any-return]
