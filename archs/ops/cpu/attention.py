"""What the two attention kernels share. Both keep a running softmax over blocks of keys, never length x length.

Both do the same arithmetic in the same order, so a token's result does not depend on the pass that it came in:
a score is summed by lanes of the head and then by halves; blocks start at multiples of `BLOCK`; and shares and
values are added up key by key.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from mlx_run.archs.ops.specs import AttentionSpec
from mlx_run.quant.jit.control import Variable, loop, when
from mlx_run.quant.jit.kernel import Bytes, Floats, Int, kernel
from mlx_run.quant.jit.numbers import narrow
from mlx_run.quant.jit.values import (
    ADDRESS,
    BOOL,
    F32,
    I32,
    I64,
    U8,
    Index,
    Pointer,
    Type,
    Value,
    fma,
    maximum,
    minimum,
)
from mlx_run.quant.jit.vectors import fold, parts

OPTIONS = {"window", "sparsity", "latent", "stores"}
BLOCK = 64
SPAN_WORDS = 5
LOWEST_SCORE = -3e38  # finite, so that a query that has seen nothing yet subtracts no infinity from another


class Rows(NamedTuple):
    """Part of an array: token t's numbers start at `first + t * stride`."""

    array: Floats
    first: Int
    stride: Int

    def at(self, token: Value, offset: Index) -> Pointer:
        return self.array + (self.first + token * self.stride + offset)


class Held(NamedTuple):
    """A `Span`, its cache, and the row of its first token."""

    entries: Pointer
    capacity: Value
    first: Value
    start: Value
    row: Value
    tokens: Value


class Spans(NamedTuple):
    """The spans of one launch, all of as many `tokens`. The table has the rest of each `Held`, as int64."""

    table: Bytes
    tokens: Int

    def __call__(self, index: Value) -> Held:
        words = self.table.view(I64) + index * SPAN_WORDS
        return Held(Pointer(U8, words.view(ADDRESS)[0].name), words[1], words[2], words[3], words[4], self.tokens)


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
    def blocks(self, start: Value, end: Value, queries: Sequence[tuple[Value, Value]]) -> Iterator[tuple[Value, Value]]:
        """A loop over the blocks of keys that queries (head, position) in [start, end) see: first position, length."""
        oldest = maximum(self.held.first, start + 1 - self.spec.window) if self.spec.window else self.held.first
        with loop(end, start=oldest // BLOCK * BLOCK, step=BLOCK) as boundary:
            position = maximum(boundary, oldest)
            length = minimum(boundary + BLOCK, end) - position
            with when(self._sees_any(queries, position, length)) if self.spec.sparsity else nullcontext():
                yield position, length

    def _sees_any(self, queries: Sequence[tuple[Value, Value]], position: Value, length: Value) -> Value:
        is_seen = Variable(BOOL(0))
        with loop(position + length, start=position) as key:
            for head, query in queries:
                is_seen.value |= fold(self.visible(head, query, key), operator.or_)
        return is_seen.value


@kernel
def store(task: Int, entries: Rows, spans: Spans, *, spec: AttentionSpec, number: Type) -> None:
    held, token = spans(task // spans.tokens), task % spans.tokens
    with loop(spec.slots) as slot:
        source = entries.at(held.row + token, slot * spec.head_size)
        destination = Cache(spec, number, held).key(slot, held.start + token)
        for part in parts(spec.head_size):
            part.store(destination, narrow(part.load(source), number))


def first_softmax(sinks: Pointer, head: Value, lanes: int = 1) -> tuple[Variable, Variable]:
    """The best score and the sum of shares, before any key."""
    best, weight = Variable((F32 * lanes)(LOWEST_SCORE)), Variable((F32 * lanes)(0))
    with when(sinks.exists()):
        best.value, weight.value = sinks[head].stretch(lanes), 1
    return best, weight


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
