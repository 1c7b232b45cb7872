"""Attention in plain MLX. A decoding step comes here for every layer, so the way for few queries is kept short."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import mlx.core as mx

from mlx_run.archs.ops import masks
from mlx_run.archs.ops.specs import AttentionSpec, Span

# Queries attend in groups with at most this many scores or mask entries, so that none is length x length.
SCORE_LIMIT = 1 << 25
# float16 scores are computed this much too small, and restored inside the softmax, in float32.
FLOAT16_HEADROOM = 1024
# For few queries, Metal fuses these sizes of head, with up to so many queries on one key.
VECTOR_HEADS, VECTOR_QUERIES = (64, 96, 128, 256), 32
# It fuses these for a prompt only if told to. In float32 their tiles would not fit a threadgroup's memory.
WIDE_HEADS = (192, 256)

Softmax = Callable[[mx.array, float, mx.array | None, bool], mx.array]


def fuses_one_query(spec: AttentionSpec) -> bool:
    """With no mask, given only the keys in its window."""
    is_dense = spec.sparsity is None and spec.latent is None
    return is_dense and spec.head_size in VECTOR_HEADS and spec.heads <= VECTOR_QUERIES * spec.kv_heads


def attend_span(
    x: mx.array, row: int, span: Span, spec: AttentionSpec, sinks: mx.array | None, softmax: Softmax
) -> mx.array:
    """`attention` for a span whose entries are stored. Strides cost the host a third of what slices do."""
    cache, count, size, heads = span.cache, span.count, spec.head_size, spec.kv_heads
    entries, column, stride = cache.entries, span.start - cache.first, x.size // len(x)
    begin = max(0, column + 1 - spec.window) if spec.window else 0
    slot, length = entries.shape[1] * size, column + count - begin
    strides, first_value = (heads * slot, slot, size, 1), begin * size + (0 if spec.latent else heads * slot)
    queries = mx.as_strided(x, (1, spec.heads, count, size), (stride, size, stride, 1), row * stride)
    keys = mx.as_strided(entries, (1, heads, length, size), strides, begin * size)
    values = mx.as_strided(entries, (1, heads, length, spec.latent or size), strides, first_value)
    if count == 1 and fuses_one_query(spec):
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=spec.scale, sinks=sinks).reshape(1, -1)
    return attention(queries, keys, values, span.start + count, spec, sinks, softmax)


def attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    end: int,
    spec: AttentionSpec,
    sinks: mx.array | None,
    softmax: Softmax,
) -> mx.array:
    """[tokens, heads * value size], of operands [1, heads, positions, size] whose positions all stop at `end`."""
    count, length = queries.shape[2], keys.shape[2]
    fuses, is_few = _metal_fuses(spec, count, values), count <= masks.FEW_QUERIES
    is_whole = is_few or (fuses and spec.sparsity is None and mx.default_device() == mx.gpu)
    if not is_whole and count > (group := max(1, SCORE_LIMIT // (spec.heads * length))):
        parts = []
        for first in range(0, count, group):
            later = max(0, count - first - group)
            seen = slice(max(0, length - count + first + 1 - spec.window) if spec.window else 0, length - later)
            part = (queries[:, :, first : first + group], keys[:, :, seen], values[:, :, seen])
            parts.append(attention(*part, end - later, spec, sinks, softmax))
        return mx.concatenate(parts)

    mask, window = None, -1
    if not masks.is_plain_causal(spec, end - length, end):
        if fuses and spec.window and spec.sparsity is None:
            window = spec.window
        else:
            mask = masks.visible(spec, end - length, end - count, end)
    if fuses or sinks is not None:
        options = {"scale": spec.scale, "window_size": window, "mask": "causal" if mask is None else mask}
        insists = fuses and not is_few and spec.head_size in WIDE_HEADS and mx.default_device() == mx.gpu
        output = _by_mlx(insists, queries, keys, values, sinks=sinks, **options)
    else:
        output = _unfused(queries, keys, values, spec.scale, mask, softmax)
    return (output if count == 1 else output.swapaxes(1, 2)).reshape(count, -1)


def _by_mlx(insists: bool, *operands: mx.array, **options: Any) -> mx.array:
    if insists:
        with suppress(ValueError):  # this release of MLX has no such kernel after all
            return mx.fast.scaled_dot_product_attention(*operands, force_fused=True, **options)
    return mx.fast.scaled_dot_product_attention(*operands, **options)


def _unfused(
    queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | None, softmax: Softmax
) -> mx.array:
    (_, heads, count, size), (_, kv_heads, length, _) = queries.shape, keys.shape
    if queries.dtype == mx.float16:
        queries, scale = queries / FLOAT16_HEADROOM, scale * FLOAT16_HEADROOM
    # Heads that share a key become rows of one product, which reads the cache once.
    scores = queries.reshape(1, kv_heads, -1, size) @ keys.swapaxes(2, 3)
    if count == 1 and mask is None:
        return softmax(scores, scale, None, False) @ values
    shares = softmax(scores.reshape(heads, count, length), scale, mask, mask is None)
    return (shares.reshape(1, kv_heads, -1, length) @ values).reshape(1, heads, count, -1)


def _metal_fuses(spec: AttentionSpec, queries: int, values: mx.array) -> bool:
    """Whether `mx.fast.scaled_dot_product_attention` is one Metal kernel for this shape."""
    if values.shape[-1] != spec.head_size:
        return False
    if queries <= masks.FEW_QUERIES:
        return spec.head_size in VECTOR_HEADS and queries * spec.heads <= VECTOR_QUERIES * spec.kv_heads
    return spec.head_size in (64, 72, 80, 96, 128) or (spec.head_size in WIDE_HEADS and values.dtype != mx.float32)
