"""Operations across the lanes of a vector, and on vectors that end early."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from mlx_run.quant.jit.assembly import assign, target
from mlx_run.quant.jit.control import Variable, loop, stack, when
from mlx_run.quant.jit.values import BOOL, I64, U8, Index, Pointer, Value, call, maximum, minimum, where

CACHE_LINE = 64


Whole = TypeVar("Whole", int, Value)


def ceil_div(a: Whole, b: Whole | int) -> Whole:
    return (a + b - 1) // b


def aligned(array: Pointer) -> Pointer:
    """The first cache line that starts in it."""
    return (array.view(U8) + (-Value(I64, assign(f"ptrtoint {array} to i64")) & (CACHE_LINE - 1))).view(array.element)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine a power of two of lanes into one."""
    while (half := vector.lanes // 2) > 0:
        vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
    return vector


def total(vector: Value) -> Value:
    return fold(vector, Value.__add__)


def _exchange(a: Value, b: Value, distance: int) -> tuple[Value, Value]:
    """Swap the odd runs of `distance` lanes in `a` with the even runs in `b`."""
    low = [lane + a.lanes - distance if lane & distance else lane for lane in range(a.lanes)]
    return a.pick(low, b), a.pick([lane + distance for lane in low], b)


def transpose(rows: list[Value]) -> list[Value]:
    """Of a square."""
    rows, distance = list(rows), len(rows)
    while (distance := distance // 2) > 0:
        for i in range(len(rows)):
            if not i & distance:
                rows[i], rows[i + distance] = _exchange(rows[i], rows[i + distance], distance)
    return rows


def totals(rows: list[Value]) -> Value:
    """The sum of each row of a square."""
    while (half := len(rows) // 2) > 0:
        rows = [Value.__add__(*_exchange(rows[i], rows[i + half], half)) for i in range(half)]
    return rows[0]


def gather(vectors: Sequence[Value], places: Sequence[int]) -> Value:
    """The elements at given places of vectors laid end to end, in one such vector. Spare lanes hold anything."""
    lanes = vectors[0].lanes
    places = [*places, *[places[0]] * (lanes - len(places))]
    first, *others = sorted({place // lanes for place in places})
    result = vectors[first].pick(place % lanes for place in places)
    for other in others:
        picks = (lanes + place % lanes if place // lanes == other else lane for lane, place in enumerate(places))
        result = result.pick(picks, vectors[other])
    return result


def unzip(vectors: list[Value]) -> list[Value]:
    """Of n vectors laid end to end: elements 0, n, 2n...; elements 1, n + 1...; and so on."""
    count, lanes = len(vectors), vectors[0].lanes
    if count % 2:
        return [gather(vectors, range(i, count * lanes, count)) for i in range(count)]
    pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
    even, odd = (unzip([a.pick(range(i, 2 * lanes, 2), b) for a, b in pairs]) for i in range(2))
    return [vector for pair in zip(even, odd, strict=True) for vector in pair]


def prefetch(pointer: Pointer, nbytes: int, once: bool = False) -> None:
    for offset in range(0, nbytes, CACHE_LINE):
        (pointer.view(U8) + offset).prefetch(once)


@dataclass(frozen=True)
class Part:
    """`lanes` elements from `start` on, of an array that has `size`. Those past its end are not touched."""

    start: Index
    size: Index | None
    """None if it is known to be large enough."""
    lanes: int

    def load(self, array: Pointer) -> Value:
        """Zeros stand in for what is missing."""
        source, vector = array + self.start, array.element * self.lanes
        if self._is_whole():
            return source.load(self.lanes)
        if target().has_avx512:
            return call("llvm.masked.load", vector, source, self._mask(), vector(0))
        result, padded = Variable(vector(0)), stack(vector)
        with when(self._count().equals(self.lanes)):
            result.value = source.load(self.lanes)
        with when(self._count() < self.lanes):
            padded[0] = 0
            self._copy(padded, source)
            result.value = padded[0]
        return result.value

    def store(self, array: Pointer, value: Value) -> None:
        if self._is_whole():
            array[self.start] = value
        elif target().has_avx512:
            call("llvm.masked.store", None, value, array + self.start, self._mask())
        else:
            with when(self._count().equals(self.lanes)):
                array[self.start] = value
            with when(self._count() < self.lanes):
                padded = stack(value.type)
                padded[0] = value
                self._copy(array + self.start, padded)

    def only(self, value: Value) -> Value:
        """The value in the lanes that exist, and 0 in the others."""
        return value if self._is_whole() else where(self._mask(), value, 0)

    def _is_whole(self) -> bool:
        if isinstance(self.start, int) and isinstance(self.size, int):
            return self.start + self.lanes <= self.size
        return self.size is None

    def _count(self) -> Value:
        assert self.size is not None
        return minimum(maximum(I64(self.size) - self.start, 0), self.lanes)

    def _mask(self) -> Value:
        return U8.of(range(self.lanes)) < self._count().to(U8)

    def _copy(self, destination: Pointer, source: Pointer) -> None:
        call("llvm.memcpy", None, destination, source, self._count() * (source.element.bits // 8), BOOL(0))


def pieces(size: int) -> list[Part]:
    """The registers that an array of a known size fills."""
    return [Part(start, size, target().lanes) for start in range(0, size, target().lanes)]


def parts(size: Index, lanes: int = 0, stop: Index | None = None) -> Iterator[Part]:
    """A loop over an array, by default a register at a time. The body is written twice: for whole parts, and the rest.

    With `stop`, empty parts follow up to there.
    """
    lanes = lanes or target().lanes
    whole = size // lanes * lanes
    with loop(whole, step=lanes) as start:
        yield Part(start, None, lanes)
    with loop(size if stop is None else stop, start=whole, step=lanes) as start:
        yield Part(start, size, lanes)
