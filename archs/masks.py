"""Which keys a query may see."""

from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlx_run.archs.specs import AttentionSpec


def is_plain_causal(spec: AttentionSpec, first_key: int, end: int) -> bool:
    """Whether neither window nor sparsity hides any key in [first_key, end) from a query before `end`."""
    within_window = spec.window is None or end - first_key <= spec.window
    return within_window and (spec.sparsity is None or end <= spec.sparsity.local * spec.sparsity.block)


@lru_cache(maxsize=16)  # the layers of one pass ask for the same masks
def visible(spec: AttentionSpec, first_key: int, start: int, end: int) -> mx.array:
    """Booleans [queries, keys], or [heads, queries, keys] with sparsity, for the queries at [start, end).

    Made on the host, where positions are known, so that it costs no launch.
    """
    queries, keys = np.arange(start, end)[:, None], np.arange(first_key, end)
    mask = keys <= queries
    if spec.window is not None:
        mask &= keys > queries - spec.window
    if sparsity := spec.sparsity:
        blocks, heads = keys // sparsity.block, np.arange(spec.heads)[:, None, None]
        local = blocks > queries // sparsity.block - sparsity.local
        mask = mask & (local | ((blocks + heads * sparsity.head_step + 1) % sparsity.stride == 0))
    return mx.array(mask)
