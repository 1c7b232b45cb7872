"""What the two attention kernels share. Both keep a running softmax over blocks of keys, never length x length."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from mlx_run.archs.ops.specs import AttentionSpec
from mlx_run.quant.jit.control import Variable, loop, when
from mlx_run.quant.jit.kernel import Bytes, Floats, Int, kernel
from mlx_run.quant.jit.numbers import narrow
from mlx_run.quant.jit.values import BOOL, I32, Index, Pointer, Type, Value, fma, maximum, minimum
from mlx_run.quant.jit.vectors import fold, parts

LOWEST_SCORE = -3e38  # finite, so that a query that has seen nothing yet subtracts no infinity from another


class Rows(NamedTuple):
    """A span's share of an array: token t's numbers start at `first + t * stride`."""

    array: Floats
    first: Int
    stride: Int

    def at(self, token: Value, offset: Index) -> Pointer:
        return self.array + (self.first + token * self.stride + offset)


class Held(NamedTuple):
    """A `Span` and its cache."""

    entries: Bytes
    capacity: Int
    first: Int
    start: Int
    tokens: Int


@dataclass(frozen=True)
class Cache:
    spec: AttentionSpec
    number: Type
    held: Held

    def key(self, slot: Value, position: Value) -> Pointer:
        held = self.held
        return held.entries.view(self.number) + (slot * held.capacity + position - held.first) * self.spec.head_size

    def value(self, slot: Value, position: Value) -> Pointer:
        return self.key(slot if self.spec.latent else slot + self.spec.kv_heads, position)

    def visible(self, head: Value, query: Value, key: Value) -> Value:
        """Of positions, either of which may be a vector."""
        head, query, key = head.to(I32), query.to(I32), key.to(I32)
        seen = key <= query
        if self.spec.window:
            seen &= key > query - self.spec.window
        if sparsity := self.spec.sparsity:
            block = key // sparsity.block
            strided = ((block + head * sparsity.head_step + 1) % sparsity.stride).equals(0)
            seen &= (block > query // sparsity.block - sparsity.local) | strided
        return seen

    @contextmanager
    def blocks(
        self, size: int, start: Value, end: Value, queries: Sequence[tuple[Value, Value]]
    ) -> Iterator[tuple[Value, Value]]:
        """A loop over the blocks of keys that queries (head, position) in [start, end) see: first position, length."""
        oldest = maximum(self.held.first, start + 1 - self.spec.window) if self.spec.window else self.held.first
        with loop(end, start=oldest // size * size, step=size) as boundary:
            position = maximum(boundary, oldest)
            length = minimum(boundary + size, end) - position
            with when(self._sees_any(queries, position, length)) if self.spec.sparsity else nullcontext():
                yield position, length

    def _sees_any(self, queries: Sequence[tuple[Value, Value]], position: Value, length: Value) -> Value:
        is_seen = Variable(BOOL(0))
        with loop(position + length, start=position) as key:
            for head, query in queries:
                is_seen.value |= fold(self.visible(head, query, key), operator.or_)
        return is_seen.value


@kernel
def store(token: Int, entries: Rows, held: Held, *, spec: AttentionSpec, number: Type) -> None:
    with loop(spec.slots) as slot:
        destination = Cache(spec, number, held).key(slot, held.start + token)
        for part in parts(spec.head_size):
            part.store(destination, narrow(part.load(entries.at(token, slot * spec.head_size)), number))


def add_products(
    sums: list[list[Value]],
    depth: Index,
    scalars: Callable[[Value], list[Value]],
    vectors: Callable[[Value], list[Value]],
) -> list[list[Value]]:
    """sums[i][j] + the sum over k of scalars(k)[i] * vectors(k)[j], in registers."""
    variables = [[Variable(value) for value in row] for row in sums]
    with loop(depth) as k:
        right = vectors(k)
        for row, left in zip(variables, scalars(k), strict=True):
            for variable, vector in zip(row, right, strict=True):
                variable.value = fma(left, vector, variable.value)
    return [[variable.value for variable in row] for row in variables]
