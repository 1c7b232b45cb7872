"""The delta net's kernel against the recurrence as it is published, in float64."""

import mlx.core as mx
import numpy as np
import pytest
from support.float64 import normal, wide

from mlx_run.archs.ops.metal import delta
from mlx_run.archs.ops.specs import DeltaRule, Norm
from mlx_run.quant.metal.kernel import TOLERANCE


def reference(u, x, state, rule):
    keys, heads, size = rule.key_heads, rule.value_heads, rule.size
    shared = np.arange(heads) % keys if rule.tiled else np.arange(heads) // (heads // keys)
    state, outputs = wide(state), []
    for convolved, row in zip(wide(u).reshape(len(u), -1, size), wide(x), strict=True):
        unit = convolved / np.sqrt((convolved**2).sum(-1, keepdims=True) + 1e-6)
        q, k, v = unit[shared] / size**0.5, unit[keys + shared], convolved[2 * keys :]
        z, b, a = np.split(row[u.shape[1] :], [heads * size, heads * size + heads])
        state = state * np.exp(wide(rule.rates) * np.logaddexp(a + wide(rule.step_bias), 0))[:, None, None]
        change = (v - np.einsum("hvk,hk->hv", state, k)) / (1 + np.exp(-b))[:, None]
        state = state + change[:, :, None] * k[:, None]
        read = np.einsum("hvk,hk->hv", state, q)
        normed = read / np.sqrt((read**2).mean(-1, keepdims=True) + rule.norm.eps) * wide(rule.norm.weight)
        outputs.append(normed.ravel() * z / (1 + np.exp(-z)))
    return np.array(outputs), state


def arguments(tokens, keys, heads, size, tiled, dtype):
    rates, norm = -normal(heads).abs() / 4, Norm(normal(size), None, 1e-6)
    channels = (2 * keys + heads) * size
    u, x = normal(tokens, channels, dtype=dtype), normal(tokens, channels + heads * (size + 2), dtype=dtype) * 3
    return u, x, normal(heads, size, size), DeltaRule(keys, heads, size, rates, normal(heads), norm, tiled)


@pytest.mark.parametrize(
    ("keys", "heads", "size", "tiled", "dtype"),
    [(1, 2, 128, False, mx.float32), (2, 6, 24, True, mx.float16), (4, 8, 32, False, mx.bfloat16)],
)
def test_one_token_and_a_ragged_prompt(no_fallback, keys, heads, size, tiled, dtype):
    kernel = delta.kernel()
    for tokens in (1, 19):
        given = arguments(tokens, keys, heads, size, tiled, dtype)
        for got, want in zip(kernel(*given), reference(*given), strict=True):
            np.testing.assert_allclose(wide(got), want, atol=TOLERANCE[got.dtype] * np.abs(want).max() / 2)
    assert len(kernel.passed) == 1


def test_the_result_does_not_depend_on_how_tokens_are_grouped(no_fallback):
    kernel, (u, x, state, rule) = delta.kernel(), arguments(11, 4, 8, 32, False, mx.bfloat16)
    whole, last = kernel(u, x, state, rule)
    begun, between = kernel(u[:3], x[:3], state, rule)
    rest, after = kernel(u[3:], x[3:], between, rule)
    assert mx.array_equal(whole, mx.concatenate([begun, rest]))
    assert mx.array_equal(last, after)


def test_a_head_size_that_the_kernel_does_not_take_goes_to_the_twin(no_fallback):
    kernel, given = delta.kernel(), arguments(3, 1, 2, 12, False, mx.float32)
    np.testing.assert_allclose(wide(kernel(*given)[0]), reference(*given)[0], atol=1e-4)
    assert not kernel.passed
