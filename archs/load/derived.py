"""Tensors that are worked out from stored ones when they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.files.matrices import Matrix, Run
from mlx_run.quant.files.stored_types import F32
from mlx_run.quant.files.tensors import Bytes, Tensor

Numbers = NDArray[Any]


def computed(source: Matrix, function: Callable[[Numbers], Numbers], shape: tuple[int, ...] | None = None) -> Matrix:
    """A small float32 array, of the source's shape unless one is given."""
    return Matrix.of(_Computed(F32, shape or source.shape, source, function))


def each_transposed(stack: Matrix) -> Matrix:
    """Of an unquantised stack."""
    count, rows, columns = stack.shape
    tensors = (_Transposed(run.tensor.type, (columns, rows), run) for (run,) in stack.members)
    return Matrix((count, columns, rows), tuple((Run(tensor, range(columns)),) for tensor in tensors))


def forget() -> None:
    """Free what reading kept."""
    _transposed.cache_clear()


@dataclass(frozen=True, eq=False)
class _Computed(Tensor):
    source: Matrix
    function: Callable[[Numbers], Numbers]

    def read(self, start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):  # a damaged number shows later, as logits that are not finite
            values = self.function(self.source.floats())
        return np.ascontiguousarray(values.reshape(-1, self.columns)[start:stop], np.float32).view(np.uint8)


@dataclass(frozen=True, eq=False)
class _Transposed(Tensor):
    source: Run

    def read(self, start: int, stop: int) -> Bytes:
        return _transposed(self.source)[start:stop]


@lru_cache(maxsize=4)
def _transposed(run: Run) -> Bytes:
    """Every chunk of the result needs the whole source."""
    return np.ascontiguousarray(run.read().view(f"u{run.tensor.type.size}").T).view(np.uint8)
