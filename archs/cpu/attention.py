"""Attention with a running softmax over blocks of keys, so that no length x length array exists.

`attend_many` has a query in each lane, and suits a prompt. `attend_few` has a dimension in each lane, and suits
decoding, where reading the cache is all that counts.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce

from mlx_run.archs.specs import AttentionSpec
from mlx_run.quant.cpu.assembly import target
from mlx_run.quant.cpu.control import Variable, loop, stack, when
from mlx_run.quant.cpu.kernel import Bytes, Floats, Int, kernel
from mlx_run.quant.cpu.numbers import exp, narrow, widen
from mlx_run.quant.cpu.values import BOOL, F32, I32, U8, Index, Pointer, Type, Value, fma, maximum, minimum, where
from mlx_run.quant.cpu.vectors import Part, fold, parts, prefetch, total, totals, transpose

QUERY_VECTORS = 2
KEY_BLOCK = 64
_LOWEST = -3e38  # finite, so that a query that has seen nothing yet subtracts no infinity from another
_AHEAD = 4096  # bytes


@kernel
def store(
    token: Int,
    entries: Floats,
    stride: Int,
    first: Int,
    slots: Int,
    size: Int,
    cache: Bytes,
    capacity: Int,
    column: Int,
    *,
    number: Type,
) -> None:
    """A token's entries start at `first + token * stride`."""
    with loop(slots) as slot:
        for part in parts(size):
            values = part.load(entries + (first + token * stride + slot * size))
            part.store(cache.view(number) + (slot * capacity + column + token) * size, narrow(values, number))


@dataclass(frozen=True)
class _Keys:
    """One key-value head's share of the cache. Positions index it as they are."""

    spec: AttentionSpec
    cache: Pointer
    capacity: Value
    first: Value
    head: Value

    def key(self, position: Value) -> Pointer:
        return self.cache + (self.head * self.capacity + position - self.first) * self.spec.head_size

    def value(self, position: Value) -> Pointer:
        return self.key(position if self.spec.latent else position + self.capacity * self.spec.kv_heads)

    def visible(self, query: Value, key: Value, head: Value) -> Value:
        """Of positions (int32), either of which may be a vector."""
        seen = key <= query
        if self.spec.window:
            seen &= key > query - min(self.spec.window, 2**30)
        if sparsity := self.spec.sparsity:
            block = key // sparsity.block
            strided = ((block + head.to(I32) * sparsity.head_step + 1) % sparsity.stride).equals(0)
            seen &= (block > query // sparsity.block - sparsity.local) | strided
        return seen

    @contextmanager
    def blocks(
        self, start: Value, end: Value, size: int, sees: Callable[[Value], Value]
    ) -> Iterator[tuple[Value, Value]]:
        """The first position and length of each block of keys that matters to the queries at [start, end)."""
        oldest = maximum(self.first, start + 1 - min(self.spec.window, 2**30)) if self.spec.window else self.first
        with loop(end, start=oldest // size * size, step=size) as aligned:
            position = maximum(aligned, oldest)
            length = minimum(aligned + size, end) - position
            is_seen = Variable(BOOL(0))
            if self.spec.sparsity:
                with loop(length) as i:
                    is_seen.value |= fold(sees((position + i).to(I32)), Value.__or__)
            with when(is_seen.value) if self.spec.sparsity else nullcontext():
                yield position, length


def _add_products(
    sums: list[list[Value]],
    depth: Index,
    scalars: Callable[[Value], list[Value]],
    vectors: Callable[[Value], list[Value]],
) -> list[list[Value]]:
    """sums[i][j] + the sum over k of scalars(k)[i] * vectors(k)[j], in registers."""
    held = [[Variable(value) for value in row] for row in sums]
    with loop(depth) as k:
        right = vectors(k)
        for row, left in zip(held, scalars(k), strict=True):
            for variable, vector in zip(row, right, strict=True):
                variable.value = fma(left, vector, variable.value)
    return [[variable.value for variable in row] for row in held]


def _pieces(size: int) -> list[Part]:
    return [Part(start, size, target().lanes) for start in range(0, size, target().lanes)]


def _zeros(element: Type, count: int) -> Pointer:
    array = stack(element, count)
    with loop(count) as i:
        array[i] = 0
    return array


@kernel
def attend_many(
    task: Int,
    x: Floats,
    stride: Int,
    out: Floats,
    first_row: Int,
    count: Int,
    cache: Bytes,
    capacity: Int,
    first: Int,
    start: Int,
    *,
    spec: AttentionSpec,
    number: Type,
) -> None:
    """A task is `QUERY_VECTORS` vectors of tokens, for one head."""
    lanes, size, value_size = target().lanes, spec.head_size, spec.latent or spec.head_size
    vector, width, together = F32 * lanes, QUERY_VECTORS * lanes, target().registers // 4
    padded, sides = len(_pieces(size)) * lanes + -len(_pieces(size)) * lanes % together, range(QUERY_VECTORS)
    tiles = (count + (width - 1)) // width
    head, token = task // tiles, task % tiles * width
    tokens = minimum(count - token, width)
    keys = _Keys(spec, cache.view(number), capacity, first, head // (spec.heads // spec.kv_heads))
    positions = [
        minimum(I32.of(range(v * lanes, (v + 1) * lanes)), tokens.to(I32) - 1) + (start + token).to(I32) for v in sides
    ]

    # Each of these is [dimension or key, side], with a token in each lane.
    queries, scores = stack(vector, padded * QUERY_VECTORS), stack(vector, KEY_BLOCK * QUERY_VECTORS)
    results = _zeros(vector, padded * QUERY_VECTORS)
    staged = _zeros(F32, KEY_BLOCK * padded)
    best, weight = [Variable(vector(_LOWEST)) for _ in sides], [Variable(vector(0)) for _ in sides]

    def row_of(array: Pointer, index: Value) -> list[Value]:
        return [array[index * QUERY_VECTORS + v] for v in sides]

    def set_rows(array: Pointer, index: Value, rows: list[list[Value]]) -> None:
        for i, row in enumerate(rows):
            for v in sides:
                array[(index + i) * QUERY_VECTORS + v] = row[v]

    def stage(source: Pointer, length: Value) -> None:
        with loop(length) as i:
            prefetch(source + (i + KEY_BLOCK) * size, size * number.nbytes)
            for piece in _pieces(size):
                staged[i * padded + piece.start] = widen(piece.load(source + i * size))

    with loop(QUERY_VECTORS) as side, loop(size, step=lanes) as d:
        part = Part(d, size, lanes)
        rows = [first_row + token + minimum(side * lanes + i, tokens - 1) for i in range(lanes)]
        for i, turned in enumerate(transpose([part.load(x + (row * stride + head * size)) for row in rows])):
            queries[(part.start + i) * QUERY_VECTORS + side] = turned * spec.scale

    def sees(key: Value) -> Value:
        return reduce(Value.__or__, [keys.visible(query, key, head) for query in positions])

    with keys.blocks(start + token, start + token + tokens, KEY_BLOCK, sees) as (position, length):
        stage(keys.key(position), length)
        with loop(length, step=together) as key:
            products = _add_products(
                [[vector(0)] * QUERY_VECTORS] * together,
                size,
                lambda d: [staged[(key + i) * padded + d] for i in range(together)],
                lambda d: row_of(queries, d),
            )
            set_rows(scores, key, products)

        before = [variable.value for variable in best]
        with loop(length) as key:
            for v, score in enumerate(row_of(scores, key)):
                masked = where(keys.visible(positions[v], (position + key).to(I32), head), score, -math.inf)
                scores[key * QUERY_VECTORS + v], best[v].value = masked, maximum(masked, best[v].value)
        fading = [exp(before[v] - best[v].value) for v in sides]
        for v in sides:
            weight[v].value *= fading[v]
        with loop(length) as key:
            for v, score in enumerate(row_of(scores, key)):
                scores[key * QUERY_VECTORS + v] = share = exp(score - best[v].value)
                weight[v].value += share

        if not spec.latent:
            stage(keys.value(position), length)
        with loop(value_size, step=together) as d:
            products = _add_products(
                [[result * fading[v] for v, result in enumerate(row_of(results, d + i))] for i in range(together)],
                length,
                lambda key: [staged[key * padded + d + i] for i in range(together)],
                lambda key: row_of(scores, key),
            )
            set_rows(results, d, products)

    with loop(value_size) as d:
        set_rows(results, d, [[result * (1 / weight[v].value) for v, result in enumerate(row_of(results, d))]])
    with loop(QUERY_VECTORS) as side, loop(value_size, step=lanes) as d:
        part = Part(d, value_size, lanes)
        square = transpose([results[(part.start + i) * QUERY_VECTORS + side] for i in range(lanes)])
        for i, result in enumerate(square):  # spare lanes repeat the last token
            row = first_row + token + minimum(side * lanes + i, tokens - 1)
            part.store(out + (row * spec.heads + head) * value_size, result)


@kernel
def attend_few(
    task: Int,
    x: Floats,
    stride: Int,
    out: Floats,
    first_row: Int,
    count: Int,
    cache: Bytes,
    capacity: Int,
    first: Int,
    start: Int,
    *,
    spec: AttentionSpec,
    number: Type,
    together: int,
) -> None:
    """A task is `together` queries that share their keys: of several heads, of several tokens, or both."""
    lanes, size, value_size = target().lanes, spec.head_size, spec.latent or spec.head_size
    vector, sharing, block = F32 * lanes, spec.heads // spec.kv_heads, 2 * lanes
    tasks = (count * sharing + (together - 1)) // together
    keys = _Keys(spec, cache.view(number), capacity, first, task // tasks)
    places = [minimum(task % tasks * together + i, count * sharing - 1) for i in range(together)]
    tokens, heads = [place // sharing for place in places], [keys.head * sharing + place % sharing for place in places]
    positions = [(start + token).to(I32) for token in tokens]
    queries = [x + ((first_row + token) * stride + head * size) for token, head in zip(tokens, heads, strict=True)]
    value_pieces = _pieces(value_size)
    products, shares = [_zeros(vector, block) for _ in places], [stack(F32, block) for _ in places]
    results = [_zeros(vector, len(value_pieces)) for _ in places]
    best, weight = [Variable(F32(_LOWEST)) for _ in places], [Variable((F32 * block)(0)) for _ in places]

    def sees(key: Value) -> Value:
        return reduce(
            Value.__or__, [keys.visible(*pair) for pair in zip(positions, [key] * together, heads, strict=True)]
        )

    with keys.blocks(start + tokens[0], start + tokens[-1] + 1, block, sees) as (position, length):
        with loop(length) as key:
            source = keys.key(position + key)
            prefetch(source.view(U8) + _AHEAD, size * number.nbytes)
            entries = [(piece, widen(piece.load(source))) for piece in _pieces(size)]
            for query, product in zip(queries, products, strict=True):
                product[key] = reduce(lambda sum_, pair: fma(pair[0].load(query), pair[1], sum_), entries, vector(0))

        fading = []
        for q in range(together):
            low, high = (totals([products[q][half + i] for i in range(lanes)]) for half in (0, lanes))
            seen = keys.visible(positions[q], I32.of(range(block)) + position.to(I32), heads[q])
            seen &= I32.of(range(block)) < length.to(I32)
            scores, before = where(seen, low.pick(range(block), high) * spec.scale, -math.inf), best[q].value
            best[q].value = maximum(fold(scores, maximum), before)
            fading.append(exp(before - best[q].value))
            shares[q][0] = share = exp(scores - best[q].value)
            weight[q].value = fma(weight[q].value, fading[q], share)

        at_once = min(8, target().registers // 2 // together)
        for begin in range(0, len(value_pieces), at_once):
            span = range(begin, min(begin + at_once, len(value_pieces)))

            def values(key: Value, span: range = span) -> list[Value]:
                source = keys.value(position + key)
                if not spec.latent:
                    prefetch((source + span.start * lanes).view(U8) + _AHEAD, len(span) * lanes * number.nbytes)
                return [widen(value_pieces[i].load(source)) for i in span]

            faded = [[results[q][i] * fading[q] for i in span] for q in range(together)]
            for result, row in zip(
                results, _add_products(faded, length, lambda key: [share[key] for share in shares], values), strict=True
            ):
                for i, value in zip(span, row, strict=True):
                    result[i] = value

    for q in range(together):
        factor = 1 / total(weight[q].value)
        for i, piece in enumerate(value_pieces):
            piece.store(out + ((first_row + tokens[q]) * spec.heads + heads[q]) * value_size, results[q][i] * factor)
