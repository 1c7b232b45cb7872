"""Attention for decoding, where reading the cache is all that counts. A lane is a dimension of the head.

A task is `together` queries that share their keys: of several heads, of several tokens, or both.
"""

import math
from functools import partial

from mlx_run.archs.ops.cpu.attention import LOWEST_SCORE, Cache, Held, Rows, add_products
from mlx_run.archs.ops.specs import AttentionSpec
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, zeroed_stack
from mlx_run.quant.jit.kernel import Int, kernel
from mlx_run.quant.jit.numbers import exp, widen
from mlx_run.quant.jit.values import F32, I32, Pointer, Type, Value, fma, maximum, minimum, where
from mlx_run.quant.jit.vectors import Part, ceil_div, fold, pieces, prefetch, total, totals

MAX_TOGETHER = 4
_AHEAD = 2048  # numbers


def _read(entries: Pointer, size: int, wanted: list[Part], once: bool, index: Value) -> list[Value]:
    entry = entries + index * size
    prefetch(entry + wanted[0].start + _AHEAD, len(wanted) * wanted[0].lanes * entries.element.nbytes, once)
    return [widen(piece.load(entry)) for piece in wanted]


class _Query:
    def __init__(self, cache: Cache, x: Rows, head: Value, token: Value) -> None:
        self._cache, self.head, self.token, self.position = cache, head, token, cache.held.start + token
        spec, vector = cache.spec, F32 * target().lanes
        self._numbers = x.at(token, head * spec.head_size)
        self._unsummed, self.shares = zeroed_stack(vector, 2 * vector.lanes), stack(F32, 2 * vector.lanes)
        self._best, self.weight = Variable(F32(LOWEST_SCORE)), Variable((F32 * (2 * vector.lanes))(0))
        self.results = zeroed_stack(vector, len(pieces(spec.latent or spec.head_size)))

    def meet(self, index: Value, key: list[Value]) -> None:
        product = key[0].type(0)
        for piece, numbers in zip(pieces(self._cache.spec.head_size), key, strict=True):
            product = fma(piece.load(self._numbers), numbers, product)
        self._unsummed[index] = product

    def weigh(self, first: Value, count: Value) -> Value:
        """Set the shares of a block's keys, and return the factor by which all earlier ones fade."""
        lanes = target().lanes
        low, high = (totals([self._unsummed[half + i] for i in range(lanes)]) for half in (0, lanes))
        places, before = I32.of(range(2 * lanes)), self._best.value
        seen = self._cache.visible(self.head, self.position, places + first.to(I32)) & (places < count.to(I32))
        scores = where(seen, low.pick(range(2 * lanes), high) * self._cache.spec.scale, -math.inf)
        self._best.value = best = maximum(fold(scores, maximum), before)
        self.shares[0] = shares = exp(scores - best)
        fading = exp(before - best)
        self.weight.value = fma(self.weight.value, fading, shares)
        return fading


@kernel
def attend(task: Int, x: Rows, out: Rows, held: Held, *, spec: AttentionSpec, number: Type, together: int) -> None:
    size, value_size, cache = spec.head_size, spec.latent or spec.head_size, Cache(spec, number, held)
    sharing, value_pieces = spec.heads // spec.kv_heads, pieces(value_size)
    tasks = ceil_div(held.tokens * sharing, together)
    slot = task // tasks
    # Spare queries repeat the last.
    places = [minimum(task % tasks * together + i, held.tokens * sharing - 1) for i in range(together)]
    queries = [_Query(cache, x, slot * sharing + place % sharing, place // sharing) for place in places]
    once = together < MAX_TOGETHER  # then no other task reads these keys
    seers = [(query.head, query.position) for query in queries]

    with cache.blocks(2 * target().lanes, queries[0].position, queries[-1].position + 1, seers) as (first, count):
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
                lambda index: [query.shares[index] for query in queries],
                partial(_read, cache.value(slot, first), size, wanted, once),
            )
            for row, values in zip(results, sums, strict=True):
                for i, value in enumerate(values):
                    row[i] = value

    for query in queries:
        factor = 1 / total(query.weight.value)
        for i, piece in enumerate(value_pieces):
            piece.store(out.at(query.token, query.head * value_size), query.results[i] * factor)
