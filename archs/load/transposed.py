"""Stacks that are stored with each matrix transposed."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mlx_run.quant.files.matrices import Matrix, Run
from mlx_run.quant.files.tensors import Bytes, Tensor


def each_transposed(stack: Matrix) -> Matrix:
    """Of an unquantised stack."""
    count, rows, columns = stack.shape
    tensors = (_Transposed(run.tensor.type, (columns, rows), run) for (run,) in stack.members)
    return Matrix((count, columns, rows), tuple((Run(tensor, range(columns)),) for tensor in tensors))


def forget() -> None:
    """Free what reading kept."""
    _transposed.cache_clear()


@dataclass(frozen=True, eq=False)
class _Transposed(Tensor):
    source: Run

    def read(self, start: int, stop: int) -> Bytes:
        return _transposed(self.source)[start:stop]


@lru_cache(maxsize=4)
def _transposed(run: Run) -> Bytes:
    """Every chunk of the result needs the whole source."""
    return np.ascontiguousarray(run.read().view(f"u{run.tensor.type.size}").T).view(np.uint8)
