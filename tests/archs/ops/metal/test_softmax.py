import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.float64 import assert_rounded, normal, wide

from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, LayerCache, Span


def floor_of(dtype):
    """float16 has no number under 6e-8."""
    return 6e-8 if dtype == mx.float16 else 1e-12


def reference(scores, scale, mask=None, causal=False):
    queries, keys = scores.shape[-2:]
    seen = np.ones(scores.shape, bool) if mask is None else np.broadcast_to(np.array(mask), scores.shape)
    if causal:
        seen = seen & (np.arange(keys) <= np.arange(keys - queries, keys)[:, None])
    scaled, shares = wide(scores) * scale, np.zeros(scores.shape)
    for row in np.ndindex(scores.shape[:-1]):
        if (visible := seen[row] & (scaled[row] > -np.inf)).any():
            powers = np.exp(scaled[row][visible] - scaled[row][visible].max())
            shares[row][visible] = powers / powers.sum()
    return shares


def check(ops, *arguments):
    """The twin too, since it is what a kernel is judged by and what runs in its place."""
    want = reference(*arguments)
    assert_rounded(ops.softmax(*arguments), want, ops.dtype, floor_of(ops.dtype))
    assert_rounded(Ops(ops.dtype).softmax(*arguments), want, ops.dtype)


def test_every_short_length_and_each_edge_of_the_loops(ops):
    edges = [edge + step for edge in (256, 512, 1024, 2048, 4096) for step in (-1, 0, 1)]
    for keys in [*range(1, 140), *edges]:
        check(ops, normal(2, 1, keys, dtype=ops.dtype) * 4, 0.3)


def test_a_row_of_200k(ops):
    scores = normal(1, 1, 200_003, dtype=ops.dtype) * 4
    assert_rounded(ops.softmax(scores, 0.5), reference(scores, 0.5), ops.dtype, floor_of(ops.dtype))


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.integers(1, 300)),
    mask_axes=st.sampled_from([0, 1, 2, 3]),
    hidden=st.sampled_from([-1.0, 0.0, 2.0]),
    causal=st.booleans(),
)
def test_masks(ops, shape, mask_axes, hidden, causal):
    mask = normal(*shape[-mask_axes:], seed=1) > hidden if mask_axes else None
    check(ops, normal(*shape, dtype=ops.dtype) * 3, 0.7, mask, causal)


@pytest.mark.parametrize("scale", [0.01, 1.0, 1024.0])
def test_scores_at_the_limit_of_the_type(ops, scale):
    limit = mx.finfo(ops.dtype).max
    rows = [[limit, -limit, limit, 0], [-limit] * 4, [limit] * 4, [-limit, -np.inf, -limit, -np.inf]]
    check(ops, mx.array(np.tile(np.float32(rows), 70)).astype(ops.dtype), scale)


@pytest.mark.parametrize("keys", [1, 5, 700])
def test_a_row_that_sees_nothing_is_zeros(ops, keys):
    scores = normal(3, keys, dtype=ops.dtype)
    scores[1] = -mx.inf
    shares = wide(ops.softmax(scores, 1.0, mx.array([[False] * keys, [True] * keys, [True] * keys])))
    assert not shares[:2].any()
    assert shares[2].sum() == pytest.approx(1, abs=0.01)


def test_a_nan_spreads_unless_it_is_masked(ops):
    scores = normal(2, 40, dtype=ops.dtype)
    scores[:, 7] = mx.nan
    shares = wide(ops.softmax(scores, 1.0, mx.arange(80).reshape(2, 40) != 7))
    assert np.isfinite(shares[0]).all()
    assert np.isnan(shares[1]).all()


@pytest.mark.parametrize("keys", [1, 2, 7, 31])
def test_starcoders_short_rows_beside_huge_ones(ops, keys):
    """A softmax that began each of 32 threads' maximum with its own element gave 0 / 0 here, and so token 0: EOS."""
    scores = normal(48, 1, keys, dtype=ops.dtype)
    scores[1::2] += 60000
    check(ops, scores, 128**-0.5, None, True)


def test_a_strided_input(ops):
    check(ops, normal(3, 50, 4, dtype=ops.dtype).swapaxes(1, 2)[..., :45], 1.0)


@pytest.mark.parametrize(
    "spec", [AttentionSpec(48, 1, 128, 128**-0.5), AttentionSpec(20, 1, 576, 1 / 16, latent=512)], ids=["mqa", "latent"]
)
def test_attention_whose_scores_pass_the_float16_limit(ops, spec):
    held = (normal(spec.slots, 9, spec.head_size) + 30).astype(ops.dtype)
    x = (normal(1, spec.heads + spec.slots, spec.head_size) + 30).astype(ops.dtype)
    x[0, spec.heads] += 20  # the new key is so far the best that rounding cannot change the answer
    assert wide(x[0, 0]) @ wide(held[0, 0]) > 65504
    output = ops.attend(x, [Span(LayerCache(held), 8, 1)], spec)
    assert_rounded(output, np.tile(wide(x[0, -1, : spec.latent]), (1, spec.heads)), ops.dtype)
    assert ops.kernels["softmax"].passed
