"""Which keys a query may see."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops.specs import AttentionSpec

FEW_QUERIES = 8


def is_plain_causal(spec: AttentionSpec, first_key: int, end: int) -> bool:
    """Whether neither window nor sparsity hides any key in [first_key, end) from a query before `end`."""
    within_window = spec.window is None or end - first_key <= spec.window
    return within_window and (spec.sparsity is None or end <= spec.sparsity.local * spec.sparsity.block)


def visible(spec: AttentionSpec, first_key: int, start: int, end: int) -> mx.array:
    """Booleans [queries, keys], or [heads, queries, keys] with sparsity, for the queries at [start, end)."""
    if end - start <= FEW_QUERIES:
        return _from_host(spec, first_key, start, end)
    mask: mx.array = _visible(mx.arange, spec, first_key, start, end)  # large, so each layer frees its own
    return mask


@lru_cache(maxsize=16)
def _from_host(spec: AttentionSpec, first_key: int, start: int, end: int) -> mx.array:
    """Costs a decoding step no launch, and serves all its layers."""
    return mx.array(_visible(np.arange, spec, first_key, start, end))


def _visible(arange: Callable[..., Any], spec: AttentionSpec, first_key: int, start: int, end: int) -> Any:
    queries, keys = arange(start, end)[:, None], arange(first_key, end)
    mask = keys <= queries
    if spec.window is not None:
        mask = mask & (keys > queries - spec.window)
    if sparsity := spec.sparsity:
        blocks, heads = keys // sparsity.block, arange(spec.heads)[:, None, None]
        local = blocks > queries // sparsity.block - sparsity.local
        mask = mask & (local | ((blocks + heads * sparsity.head_step + 1) % sparsity.stride == 0))
    return mask
