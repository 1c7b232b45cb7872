"""The plain operations, which define all the others, against their formulas in float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    Branch,
    Convolution,
    DeltaRule,
    LayerCache,
    Norm,
    Rotation,
    Routing,
    Span,
)
from mlx_run.quant.forms import DENSE
from mlx_run.quant.packed import Packed

OPS = Ops(mx.float32)


def draw(*shapes):
    random = np.random.default_rng(len(shapes))
    return [random.standard_normal(shape).astype(np.float32).astype(np.float64) for shape in shapes]


def on_device(*arrays):
    return [mx.array(array, mx.float32) for array in arrays]


def assert_close(got, want):
    np.testing.assert_allclose(np.array(got), want, rtol=1e-4, atol=1e-4)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rms(x, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_a_branch_may_be_normed_and_the_sum_scaled():
    stream, values, bias, weight, gain = arrays = draw((3, 10), (3, 10), 10, 10, 1)
    s, v, b, w, g = on_device(*arrays)
    want = (stream + rms(values + bias) * weight * 0.5) * gain
    assert_close(OPS.add(s, Branch(v, b, 0.5, Norm(w, None, 1e-6), g)), want)


def test_gates_and_the_soft_cap():
    x, source = draw((3, 8), (3, 5, 4))
    rows = source.reshape(3, -1)
    assert_close(OPS.gate(*on_device(x, source)), x * sigmoid(rows[:, -8:]))
    z = rows[:, 3:11]
    gelu = z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    assert_close(OPS.gate(*on_device(x, source), "gelu_tanh", 3), x * gelu)
    assert_close(OPS.activate(mx.array(np.hstack([z, x])), Activation("geglu")), x * gelu)
    assert_close(OPS.soft_cap(mx.array(x * 40), 30), 30 * np.tanh(x * 40 / 30))


def test_heads_that_do_not_turn_may_be_normed():
    x, cos, sin, gains, weight = arrays = draw((2, 5, 6), (2, 6), (2, 6), (2, 3), (4, 6))
    given, c, s, g, w = on_device(*arrays)
    partners, want = np.roll(np.arange(6, dtype=np.uint32), 3), x.copy()
    want[:, :4] = rms(x[:, :4]) * weight
    want[:, :3] = (want[:, :3] * cos[:, None] + want[:, :3, partners] * sin[:, None]) * gains[..., None]
    assert_close(OPS.rotate(given, Rotation(c, s, mx.array(partners), g), 3, Norm(w, None, 1e-6)), want)
    assert_close(given, x)


@pytest.mark.parametrize("tokens", [3, 40])
def test_biased_experts_with_scales_and_a_gated_shared_one(tokens):
    shapes = (tokens, 8), (tokens, 6), 5, 5, (5, 12, 8), (5, 8, 6), (5, 12), (5, 8), (tokens, 8)
    x, logits, logit_bias, scales, up, down, up_bias, down_bias, apart = draw(*shapes)
    want = apart * sigmoid(logits[:, 5:])
    for token, row in enumerate(logits[:, :5] + logit_bias):
        best = np.argsort(-row)[:2]
        for expert, weight in zip(best, softmax(row[best]), strict=True):
            gate, rest = np.split(np.minimum(up[expert] @ x[token] + up_bias[expert], 2), 2)
            hidden = gate * sigmoid(1.702 * gate) * (np.maximum(rest, -2) + 1)
            want[token] += weight * scales[expert] * (down[expert] @ hidden + down_bias[expert])
    routing = Routing("softmax", 2, logit_bias=mx.array(logit_bias), expert_scales=mx.array(scales), gates_shared=True)
    stacks = [(Packed(DENSE, each),) for each in on_device(up, down)]
    more = Activation("gegelu_halves", 2), on_device(up_bias, down_bias), mx.array(apart)
    assert_close(OPS.experts(mx.array(x), *stacks, *OPS.route(mx.array(logits), routing), *more), want)


@pytest.mark.parametrize(("size", "window"), [(64, None), (64, 5), (20, 5), (256, 5), (512, None)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_attention_with_windows_sinks_and_another_layer_s_keys(size, window, has_sinks):
    x, sinks = draw((16, 4 + 4 + 1, size), 4)
    keys, values = x[:, 4:6].repeat(2, axis=1), x[:, 6:8].repeat(2, axis=1)
    distance = np.arange(16)[:, None] - np.arange(16)
    scores = np.where((distance >= 0) & (distance < (window or 16)), np.einsum("ihd,jhd->hij", x[:, :4], keys), -np.inf)
    powers = np.exp(scores * 0.1)
    shares = powers / (powers.sum(-1, keepdims=True) + has_sinks * np.exp(sinks)[:, None, None])
    want = np.einsum("hij,jhd->ihd", shares, values).reshape(16, -1)
    cache, sinks = LayerCache(mx.zeros((4, 20, size))), mx.array(sinks) if has_sinks else None
    for start, end in ((0, 2), (2, 12), (12, 13), (13, 16)):
        for stores, heads in ((True, 9), (False, 4)):
            spec, spans = AttentionSpec(4, 2, size, 0.1, window, stores=stores), [Span(cache, start, end - start)]
            assert_close(OPS.attend(mx.array(x[start:end, :heads]), spans, spec, None, sinks), want[start:end])


def test_a_gpu_takes_a_prompt_with_wide_heads_and_a_window_whole_and_with_no_mask(monkeypatch):
    """On a CPU, MLX refuses to fuse, so there this also takes the way round that."""
    (x,), asked, attention = draw((40, 4, 256)), [], mx.fast.scaled_dot_product_attention

    def attend(dtype):
        spans = [Span(LayerCache(mx.zeros((2, 40, 256), dtype)), 0, 40)]
        return Ops(dtype).attend(mx.array(x, dtype), spans, AttentionSpec(2, 1, 256, 0.06, 7)).astype(mx.float32)

    def watched(*operands, **options):
        asked.append((operands[0].shape[2], options["mask"], options["window_size"], options.get("force_fused")))
        return attention(*operands, **options)

    monkeypatch.setattr("mlx_run.archs.ops.attention.SCORE_LIMIT", 500)
    want = attend(mx.float32)
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", watched)
    np.testing.assert_allclose(attend(mx.float16), want, atol=0.02)
    assert asked[0] == (40, "causal", 7, True)


@pytest.mark.parametrize("kind", ["silu", "gated"])
def test_convolution(kind):
    x, taps, *histories = draw((6, 15), (5, 4), (3, 5), (3, 5))
    y, after = OPS.convolve(mx.array(x), on_device(*histories), [1, 5], Convolution(mx.array(taps), kind))
    for rows, history, new in zip((slice(1), slice(1, 6)), histories, after, strict=True):
        b, c, u = np.split(x[rows], 3, axis=1)
        inputs = np.vstack([history, b * u if kind == "gated" else b])
        sums = np.array([(inputs[t : t + 4] * taps.T).sum(0) for t in range(len(b))])
        assert_close(y[rows], c * sums if kind == "gated" else sums * sigmoid(sums))
        assert_close(new, inputs[-3:])


@pytest.mark.parametrize("tiled", [False, True])
def test_delta_net(tiled):
    u, x, rates, step_bias, weight, *states = draw((5, 80), (5, 80 + 48 + 12), 6, 6, 8, (6, 8, 8), (6, 8, 8))
    rule = DeltaRule(2, 6, 8, *on_device(-np.exp(rates), step_bias), Norm(mx.array(weight), None, 1e-6), tiled)
    y, after = OPS.delta(*on_device(u, x), on_device(*states), [2, 3], rule)
    want = np.zeros((5, 6, 8))
    for token, head in np.ndindex(5, 6):
        state, heads, key = states[token >= 2][head], u[token].reshape(10, 8), head % 2 if tiled else head // 3
        q, k = (each / np.sqrt(each @ each + 1e-6) for each in (heads[key], heads[2 + key]))
        state *= np.exp(-np.exp(rates[head]) * np.log1p(np.exp(x[token, 134 + head] + step_bias[head])))
        state += sigmoid(x[token, 128 + head]) * np.outer(heads[4 + head] - state @ k, k)
        z = x[token, 80:128].reshape(6, 8)[head]
        want[token, head] = rms(state @ q / np.sqrt(8)) * weight * z * sigmoid(z)
    assert_close(y, want.reshape(5, -1))
    assert_close(mx.stack(after), np.stack(states))
