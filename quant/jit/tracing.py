"""Compiling a repacking recipe, which is written once, in NumPy.

The recipe is run on a `Traced`, which stands for a single block and emits an instruction for each NumPy operation.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from mlx_run.quant.jit.control import loop
from mlx_run.quant.jit.kernel import Bytes, Int, kernel
from mlx_run.quant.jit.numbers import narrow, widen
from mlx_run.quant.jit.values import F16, F32, I32, Type, Value, maximum, minimum

_UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.negative: operator.neg,
    np.absolute: operator.abs,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.left_shift: operator.lshift,
    np.right_shift: operator.rshift,
    np.minimum: minimum,
    np.maximum: maximum,
}


def _element(dtype: DTypeLike) -> Type:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return {2: F16, 4: F32}[dtype.itemsize]
    return Type("signed" if dtype.kind == "i" else "unsigned", 8 * dtype.itemsize)


class Traced(NDArrayOperatorsMixin):
    """An array whose elements are the lanes `places` of one long vector. Indexing changes only `places`."""

    def __init__(self, vector: Value, dtype: DTypeLike, places: NDArray[np.intp]) -> None:
        self._vector, self._places = vector, places
        self.dtype, self.shape = np.dtype(dtype), places.shape

    @classmethod
    def of(cls, vector: Value, dtype: DTypeLike, shape: Sequence[int]) -> "Traced":
        return cls(vector, dtype, np.arange(vector.lanes).reshape(shape))

    def flat(self, shape: Sequence[int] | None = None) -> Value:
        """The elements in order, broadcast to `shape`."""
        return self._vector.pick(np.broadcast_to(self._places, shape or self.shape).ravel().tolist())

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> "Traced":
        return Traced(self._vector, self.dtype, self._places[index])

    def reshape(self, *shape: int) -> "Traced":
        return Traced(self._vector, self.dtype, self._places.reshape(shape))

    def view(self, dtype: DTypeLike) -> "Traced":
        return Traced.of(self.flat().view(_element(dtype)), dtype, (*self.shape[:-1], -1))

    def astype(self, dtype: DTypeLike) -> "Traced":
        old, new, value = _element(self.dtype), _element(dtype), self.flat()
        if F16 in (old, new):
            value = widen(value) if old == F16 else narrow(value, F16)
        elif old == F32 != new or new == F32 != old:
            value = value.to(I32)  # every processor converts between float32 and int32
        return Traced.of(value.to(new), dtype, self.shape)

    def min(self, axis: int) -> "Traced":
        return self._fold(np.minimum, axis)

    def max(self, axis: int) -> "Traced":
        return self._fold(np.maximum, axis)

    def _fold(self, combine: np.ufunc, axis: int) -> "Traced":
        assert axis == -1 and self.shape[-1].bit_count() == 1
        folded = self
        while half := folded.shape[-1] // 2:
            folded = self.__array_ufunc__(combine, "__call__", folded[..., :half], folded[..., half:])
        return folded[..., 0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Traced":
        traced = [each for each in inputs if isinstance(each, Traced)]
        assert method == "__call__" and not options and all(each.dtype == self.dtype for each in traced)
        shape = np.broadcast_shapes(*(each.shape for each in traced))
        operands = [each.flat(shape) if isinstance(each, Traced) else each for each in inputs]
        return Traced.of(_UFUNCS[ufunc](*operands), self.dtype, shape)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> "Traced":
        assert function is np.concatenate
        vectors = [each.flat() for each in arguments[0]]
        places = list(np.arange(len(vectors) * vectors[0].lanes).reshape(-1, *arguments[0][0].shape))
        while len(vectors) > 1:  # recipes join a power of two of equal parts
            vectors = [a.pick(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        return Traced(vectors[0], self.dtype, np.concatenate(places, **options))


@kernel
def repack(
    _: Int, blocks: Bytes, count: Int, codes: Bytes, scales: Bytes, biases: Bytes, *, recipe: Any, size: int
) -> None:
    """One task for all `count` blocks of `size` bytes: the caller has its own threads."""
    with loop(count) as block:
        results = recipe(Traced.of((blocks + block * size).load(size), np.uint8, (1, size)))
        for output, result in zip((codes, scales, biases), results, strict=False):
            vector = result.flat()
            output[block * vector.type.nbytes] = vector
