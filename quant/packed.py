"""The one type of weight matrix."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.forms import DENSE, Form


@dataclass(frozen=True, eq=False)
class Packed:
    """A matrix [outputs, inputs], or a stack of them, laid out as `mx.quantize` would.

    A dense matrix has its values in `codes`. The true weights are `factor` times what the arrays say.
    """

    form: Form
    codes: mx.array
    scales: mx.array | None = None
    biases: mx.array | None = None
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, columns = self.codes.shape
        return (*leading, columns if self.form == DENSE else columns * 32 // self.form.bits)

    @property
    def arrays(self) -> list[mx.array]:
        return [array for array in (self.codes, self.scales, self.biases) if array is not None]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def sheets(self, which: slice) -> "Packed":
        """Some matrices of a stack."""
        scales, biases = (None if array is None else array[which] for array in (self.scales, self.biases))
        return Packed(self.form, self.codes[which], scales, biases, self.factor)


Fused = tuple[Packed, ...]
"""Matrices over the same input whose outputs lie side by side. Neighbours of one form are already one matrix."""


def host_bytes(array: mx.array) -> NDArray[Any]:
    """The memory of a contiguous array, writable and not copied. Bytes, because NumPy has no bfloat16."""
    return np.frombuffer(array, np.uint8)  # type: ignore[call-overload, no-any-return]
