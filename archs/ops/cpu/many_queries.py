"""Attention for a prompt. A task is a tile of one head's queries, one in each lane, so no sum crosses lanes."""

import math

from mlx_run.archs.ops.cpu.attention import LOWEST_SCORE, Cache, Held, Rows, add_products
from mlx_run.archs.ops.specs import AttentionSpec
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, zeroed_stack
from mlx_run.quant.jit.kernel import Int, kernel
from mlx_run.quant.jit.numbers import exp, widen
from mlx_run.quant.jit.values import F32, I32, Pointer, Type, Value, maximum, minimum, where
from mlx_run.quant.jit.vectors import Part, ceil_div, pieces, prefetch, transpose

VECTORS = 2
_KEY_BLOCK = 64


def _stage(staged: Pointer, stride: int, entries: Pointer, size: int, count: Value) -> None:
    """Widen a block of the cache, and start fetching the next."""
    with loop(count) as i:
        prefetch(entries + (i + _KEY_BLOCK) * size, size * entries.element.nbytes)
        for piece in pieces(size):
            staged[i * stride + piece.start] = widen(piece.load(entries + i * size))


@kernel
def attend(task: Int, x: Rows, out: Rows, held: Held, *, spec: AttentionSpec, number: Type) -> None:
    lanes, together = target().lanes, target().registers // 4
    size, value_size, cache = spec.head_size, spec.latent or spec.head_size, Cache(spec, number, held)
    tile, padded = F32 * (VECTORS * lanes), ceil_div(size, max(lanes, together)) * max(lanes, together)
    head, token = task // ceil_div(held.tokens, tile.lanes), task % ceil_div(held.tokens, tile.lanes) * tile.lanes
    slot, last = head // (spec.heads // spec.kv_heads), minimum(token + tile.lanes, held.tokens) - 1
    # Spare lanes repeat the last token.
    positions = minimum(I32.of(range(tile.lanes)) + token.to(I32), last.to(I32)) + held.start.to(I32)

    queries, scores, results = stack(tile, padded), stack(tile, _KEY_BLOCK), zeroed_stack(tile, padded)
    staged = zeroed_stack(F32, _KEY_BLOCK * padded)
    best, weight = Variable(tile(LOWEST_SCORE)), Variable(tile(0))

    def tokens_of(vector: Value) -> list[Value]:
        return [minimum(token + vector * lanes + i, last) for i in range(lanes)]

    with loop(VECTORS) as vector, loop(size, step=lanes) as d:
        square = [Part(d, size, lanes).load(x.at(each, head * size)) for each in tokens_of(vector)]
        for i, turned in enumerate(transpose(square)):
            (queries + (d + i)).view(turned.type)[vector] = turned * spec.scale

    with cache.blocks(_KEY_BLOCK, held.start + token, held.start + last + 1, [(head, positions)]) as (first, count):
        _stage(staged, padded, cache.key(slot, first), size, count)
        with loop(count, step=together) as key:
            products = add_products(
                [[tile(0)]] * together,
                size,
                lambda d: [staged[(key + i) * padded + d] for i in range(together)],
                lambda d: [queries[d]],
            )
            for i, (product,) in enumerate(products):
                scores[key + i] = product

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
        for each, turned in zip(tokens_of(vector), transpose(square), strict=True):
            Part(d, value_size, lanes).store(out.at(each, head * value_size), turned)
