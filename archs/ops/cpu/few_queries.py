"""Attention for decoding, where reading the cache is all that counts. A lane is a dimension of the head.

A task is `together` queries that share their keys: of several heads, of several tokens, or both.
"""

import math
from functools import partial

from mlx_run.archs.ops.cpu.attention import BLOCK, Cache, Rows, Spans, add_products, first_softmax
from mlx_run.archs.ops.specs import AttentionSpec
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, zeroed_stack
from mlx_run.quant.jit.kernel import Floats, Int, kernel
from mlx_run.quant.jit.numbers import exp, widen
from mlx_run.quant.jit.values import F32, I32, Pointer, Type, Value, fma, maximum, minimum, where
from mlx_run.quant.jit.vectors import Part, ceil_div, fold, pieces, prefetch, totals

MAX_TOGETHER = 4
_AHEAD = 2048  # numbers


def _read(entries: Pointer, size: int, wanted: list[Part], once: bool, index: Value) -> list[Value]:
    entry = entries + index * size
    prefetch(entry + wanted[0].start + _AHEAD, len(wanted) * wanted[0].lanes * entries.element.nbytes, once)
    return [widen(piece.load(entry)) for piece in wanted]


class _Query:
    def __init__(self, cache: Cache, x: Rows, sinks: Pointer, head: Value, token: Value) -> None:
        self._cache, self.head, self.row, self.position = cache, head, cache.held.row + token, cache.held.start + token
        spec, vector = cache.spec, F32 * target().lanes
        self._numbers = x.at(self.row, head * spec.head_size)
        self._unsummed, self.shares = zeroed_stack(vector, BLOCK), stack(F32, BLOCK)
        self._best, self.weight = first_softmax(sinks, head)
        self.results = zeroed_stack(vector, len(pieces(spec.latent or spec.head_size)))

    def meet(self, index: Value, key: list[Value]) -> None:
        product = key[0].type(0)
        for piece, numbers in zip(pieces(self._cache.spec.head_size), key, strict=True):
            product = fma(piece.load(self._numbers), numbers, product)
        self._unsummed[index] = product

    def weigh(self, first: Value, count: Value) -> Value:
        """Set the shares of a block's keys, and return the factor by which all earlier ones fade."""
        lanes, before = target().lanes, self._best.value
        bests = Variable(before.stretch(lanes))
        with loop(count, step=lanes) as start:
            places = I32.of(range(lanes)) + start.to(I32)
            seen = self._cache.visible(self.head, self.position, places + first.to(I32)) & (places < count.to(I32))
            sums = totals([self._unsummed[start + i] for i in range(lanes)])
            self.shares[start] = scores = where(seen, sums * self._cache.spec.scale, -math.inf)
            bests.value = maximum(scores, bests.value)
        self._best.value = best = fold(bests.value, maximum)
        with loop(count, step=lanes) as start:
            self.shares[start] = exp((self.shares + start).load(lanes) - best)
        fading = exp(before - best)
        self.weight.value *= fading
        return fading


def _shares(queries: list[_Query], are_new: bool, index: Value) -> list[Value]:
    """Of one key. New ones count towards the weight."""
    for query in queries if are_new else ():
        query.weight.value += query.shares[index]
    return [query.shares[index] for query in queries]


@kernel
def attend(
    task: Int, x: Rows, sinks: Floats, out: Rows, spans: Spans, *, spec: AttentionSpec, number: Type, together: int
) -> None:
    size, value_size, sharing = spec.head_size, spec.latent or spec.head_size, spec.heads // spec.kv_heads
    tasks, value_pieces = ceil_div(spans.tokens * sharing, together), pieces(value_size)
    held, slot = spans(task // tasks // spec.kv_heads), task // tasks % spec.kv_heads
    cache = Cache(spec, number, held)
    # Spare queries repeat the last.
    places = [minimum(task % tasks * together + i, held.tokens * sharing - 1) for i in range(together)]
    queries = [_Query(cache, x, sinks, slot * sharing + place % sharing, place // sharing) for place in places]
    once = together < MAX_TOGETHER  # then no other task reads these keys
    seers = [(query.head, query.position) for query in queries]

    with cache.blocks(queries[0].position, queries[-1].position + 1, seers) as (first, count):
        with loop(count) as index:
            key = _read(cache.key(slot, first), size, pieces(size), once, index)
            for query in queries:
                query.meet(index, key)
        fading = [query.weigh(first, count) for query in queries]
        at_once = min(8, target().registers // 2 // together)
        for start in range(0, len(value_pieces), at_once):
            wanted = value_pieces[start : start + at_once]
            results = [query.results + start for query in queries]
            sums = add_products(
                [[row[i] * factor for i in range(len(wanted))] for row, factor in zip(results, fading, strict=True)],
                count,
                partial(_shares, queries, start == 0),
                partial(_read, cache.value(slot, first), size, wanted, once),
            )
            for row, values in zip(results, sums, strict=True):
                for i, value in enumerate(values):
                    row[i] = value

    for query in queries:
        factor = 1 / query.weight.value
        for i, piece in enumerate(value_pieces):
            piece.store(out.at(query.row, query.head * value_size), query.results[i] * factor)
