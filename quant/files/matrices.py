"""Matrices described as rows of stored tensors, so that fusing, stacking and reordering copy nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.files.decoders import decode
from mlx_run.quant.files.stored_types import F32, StoredType
from mlx_run.quant.files.tensors import Bytes, Tensor
from mlx_run.quant.forms import Affine

Rows = range | NDArray[np.intp]
Numbers = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Run:
    tensor: Tensor
    rows: Rows

    def read(self) -> Bytes:
        if isinstance(self.rows, range):
            return self.tensor.read(self.rows.start, self.rows.stop)
        first = int(self.rows.min())
        return self.tensor.read(first, int(self.rows.max()) + 1)[self.rows - first]

    def floats(self) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            values = decode(self.read(), self.tensor.type)
        if not np.isfinite(values).all():
            raise self.tensor.not_finite()
        return values

    def take(self, rows: Rows) -> "Run":
        if isinstance(rows, range):
            return Run(self.tensor, self.rows[rows.start : rows.stop])
        return Run(self.tensor, rows + self.rows.start if isinstance(self.rows, range) else self.rows[rows])


@dataclass(frozen=True, eq=False)
class Matrix:
    """A vector, a matrix or a stack of matrices. Each member of the stack is a sequence of runs."""

    shape: tuple[int, ...]
    members: tuple[tuple[Run, ...], ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Matrix":
        count, rows = math.prod(tensor.shape[:-2]), math.prod(tensor.shape[-2:-1])
        return cls(tensor.shape, tuple((Run(tensor, range(i * rows, (i + 1) * rows)),) for i in range(count)))

    @property
    def runs(self) -> list[Run]:
        return [run for member in self.members for run in member]

    @property
    def types(self) -> set[StoredType]:
        return {run.tensor.type for run in self.runs}

    def floats(self) -> NDArray[np.float32]:
        return np.concatenate([run.floats() for run in self.runs]).reshape(self.shape)

    def chunks(self, weights: int) -> Iterator[tuple[int, Run]]:
        """Runs of about so many weights, each with the row at which it starts."""
        step, row = max(1, weights // self.shape[-1]), 0
        for run in self.runs:
            for start in range(0, len(run.rows), step):
                yield row + start, run.take(range(start, start + step))
            row += len(run.rows)

    def take(self, outputs: Rows) -> "Matrix":
        """The given rows of each member, which must be one run, or the given elements of a vector."""
        if len(self.shape) == 1:
            return self.computed(lambda values: np.take(values, outputs), (len(outputs),))
        members = tuple((run.take(outputs),) for (run,) in self.members)
        return Matrix((*self.shape[:-2], len(outputs), self.shape[-1]), members)

    def transposed(self) -> "Matrix":
        """Of a small matrix. Groups lie along rows, so a quantised one is quantised afresh, with bits to spare."""
        is_dense = all(stored.block == 1 for stored in self.types)
        stored = F32 if is_dense else StoredType("F32", 1, 4, Affine(8, 32))
        return Matrix.of(_Computed(stored, self.shape[::-1], self, np.transpose))

    def computed(self, function: Callable[[Numbers], Numbers], shape: tuple[int, ...] | None = None) -> "Matrix":
        """A small float32 array that is worked out when it is read, of this shape unless one is given."""
        return Matrix.of(_Computed(F32, shape or self.shape, self, function))


def side_by_side(matrices: Sequence[Matrix]) -> Matrix:
    """The outputs of each matrix in turn, member by member."""
    *leading, _, columns = matrices[0].shape
    members = zip(*(matrix.members for matrix in matrices), strict=True)
    rows = sum(matrix.shape[-2] for matrix in matrices)
    return Matrix((*leading, rows, columns), tuple(sum(parts, ()) for parts in members))


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One stack of matrices and stacks."""
    members = tuple(member for matrix in matrices for member in matrix.members)
    return Matrix((len(members), *matrices[0].shape[-2:]), members)


@dataclass(frozen=True, eq=False)
class _Computed(Tensor):
    source: Matrix
    function: Callable[[Numbers], Numbers]

    def read(self, start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):  # a damaged number shows later, as logits that are not finite
            values = self.function(self.source.floats())
        return np.ascontiguousarray(values.reshape(-1, self.columns)[start:stop], np.float32).view(np.uint8)
