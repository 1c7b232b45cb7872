"""Attention for a prompt. A task is a tile of one head's queries, one in each lane, so no sum crosses lanes."""

import math

from mlx_run.archs.ops.cpu.attention import BLOCK, Cache, Rows, Spans, add_products, first_softmax
from mlx_run.archs.ops.specs import AttentionSpec
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import loop, stack, zeroed_stack
from mlx_run.quant.jit.kernel import Floats, Int, kernel
from mlx_run.quant.jit.numbers import exp, widen
from mlx_run.quant.jit.values import F32, I32, Pointer, Type, Value, fma, maximum, minimum, where
from mlx_run.quant.jit.vectors import Part, ceil_div, pieces, prefetch, transpose

VECTORS = 2


def _stage(staged: Pointer, stride: int, entries: Pointer, size: int, count: Value) -> None:
    """Widen a block of the cache, and start fetching the next."""
    with loop(count) as i:
        prefetch(entries + (i + BLOCK) * size, size * entries.element.nbytes)
        for piece in pieces(size):
            staged[i * stride + piece.start] = widen(piece.load(entries + i * size))


def _by_halves(terms: list[Value]) -> Value:
    """Their sum, in the order in which `totals` adds the lanes of a vector."""
    return terms[0] if len(terms) == 1 else _by_halves(terms[::2]) + _by_halves(terms[1::2])


def _scores(queries: Pointer, keys: list[Pointer], size: int) -> list[Value]:
    """Summed as the kernel for few queries sums them. Only a real loop keeps LLVM from spilling the queries."""
    lanes, pairs = target().lanes, target().lanes // 2
    sums = stack(queries.element, pairs * len(keys))
    with loop(pairs) as pair:
        chains = [[queries.element(0)] * len(keys) for _ in range(2)]
        for chain, lane in zip(chains, (pair, pair + pairs), strict=True):
            for start in range(0, size, lanes):
                query = (queries + lane)[start]
                chain[:] = [fma((key + lane)[start], query, each) for key, each in zip(keys, chain, strict=True)]
        for i, (low, high) in enumerate(zip(*chains, strict=True)):
            sums[pair * len(keys) + i] = low + high
    return [_by_halves([sums[pair * len(keys) + i] for pair in range(pairs)]) for i in range(len(keys))]


@kernel
def attend(task: Int, x: Rows, sinks: Floats, out: Rows, spans: Spans, *, spec: AttentionSpec, number: Type) -> None:
    lanes, together = target().lanes, target().registers // 4
    size, value_size = spec.head_size, spec.latent or spec.head_size
    tile, padded = F32 * (VECTORS * lanes), ceil_div(size, max(lanes, together)) * max(lanes, together)
    tiles = ceil_div(spans.tokens, tile.lanes)
    held, head, token = spans(task // tiles // spec.heads), task // tiles % spec.heads, task % tiles * tile.lanes
    slot, last = head // (spec.heads // spec.kv_heads), minimum(token + tile.lanes, held.tokens) - 1
    cache = Cache(spec, number, held)
    # Spare lanes repeat the last token.
    positions = minimum(I32.of(range(tile.lanes)) + token.to(I32), last.to(I32)) + held.start.to(I32)

    queries, scores, results = stack(tile, padded), stack(tile, BLOCK), zeroed_stack(tile, padded)
    staged = zeroed_stack(F32, BLOCK * padded)
    best, weight = first_softmax(sinks, head, tile.lanes)

    def rows_of(vector: Value) -> list[Value]:
        return [held.row + minimum(token + vector * lanes + i, last) for i in range(lanes)]

    with loop(VECTORS) as vector, loop(size, step=lanes) as d:
        square = [Part(d, size, lanes).load(x.at(each, head * size)) for each in rows_of(vector)]
        for i, turned in enumerate(transpose(square)):
            (queries + (d + i)).view(turned.type)[vector] = turned

    with cache.blocks(held.start + token, held.start + last + 1, [(head, positions)]) as (first, count):
        _stage(staged, padded, cache.key(slot, first), size, count)
        with loop(count, step=together // 2) as key:
            keys = [staged + (key + i) * padded for i in range(together // 2)]
            for i, score in enumerate(_scores(queries, keys, size)):
                scores[key + i] = score * spec.scale

        before = best.value
        with loop(count) as key:
            scores[key] = score = where(cache.visible(head, positions, first + key), scores[key], -math.inf)
            best.value = maximum(score, best.value)
        fading = exp(before - best.value)
        weight.value *= fading
        with loop(count) as key:
            scores[key] = share = exp(scores[key] - best.value)
            weight.value += share

        if not spec.latent:
            _stage(staged, padded, cache.value(slot, first), size, count)
        with loop(value_size, step=together) as d:
            products = add_products(
                [[results[d + i] * fading] for i in range(together)],
                count,
                lambda key: [staged[key * padded + d + i] for i in range(together)],
                lambda key: [scores[key]],
            )
            for i, (product,) in enumerate(products):
                results[d + i] = product

    with loop(value_size) as d:
        results[d] *= 1 / weight.value
    with loop(VECTORS) as vector, loop(value_size, step=lanes) as d:
        square = [(results + (d + i)).view(F32 * lanes)[vector] for i in range(lanes)]
        for each, turned in zip(rows_of(vector), transpose(square), strict=True):
            Part(d, value_size, lanes).store(out.at(each, head * value_size), turned)
