"""With the CPU kernels and default settings, logits do not depend on how tokens are grouped into passes."""

from itertools import pairwise

import mlx.core as mx
import numpy as np
import pytest
import support.cpu  # noqa: F401  (skips this file where there are no such kernels)
from support.tiny import write_tiny

import mlx_run
from mlx_run.archs.network import Segment

IDS = np.random.default_rng(0).integers(6, 250, 90).tolist()


def logits_in_passes(network, cuts, has_neighbour):
    caches, results = [network.new_cache(0) for _ in range(1 + has_neighbour)], []
    for start, end in pairwise([0, *cuts, len(IDS)]):
        count = end - start
        for cache in caches:
            cache.reserve(start, count, len(IDS), lambda nbytes: None)
        tokens = IDS[::-1][start:end] * has_neighbour + IDS[start:end]
        logits = network(mx.array(tokens, mx.uint32), [Segment(cache, start, count, count) for cache in caches])
        results.append(np.array(logits)[-count:])
    return np.concatenate(results)


@pytest.mark.parametrize("family", ["phi3small", "glm", "qwen35moe", "gemma4", "gptoss", "lfm2"])
def test_logits_are_the_same_bit_for_bit(tmp_path, monkeypatch, family):
    monkeypatch.delenv("MLX_RUN_KERNELS", raising=False)
    network = mlx_run.load(write_tiny(tmp_path, family), quantize=4)._engine.network
    assert network.ops.groups_exactly
    whole = logits_in_passes(network, [], has_neighbour=False)
    for has_neighbour in (False, True):
        np.testing.assert_array_equal(logits_in_passes(network, [1, 2, 5, 40, 41, 45, 70], has_neighbour), whole)
