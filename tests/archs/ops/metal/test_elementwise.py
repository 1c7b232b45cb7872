import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.float64 import assert_rounded, normal, wide

from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.specs import Activation, Branch, Norm, Rotation
from mlx_run.quant.forms import DENSE
from mlx_run.quant.packed import Packed


def make_norm(width, centred):
    return Norm(normal(width, seed=1), normal(width, seed=2) if centred else None, 1e-5)


def normed(x, norm):
    if norm.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    scaled = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * wide(norm.weight)
    return scaled if norm.bias is None else scaled + wide(norm.bias)


@pytest.mark.parametrize(("shape", "centred"), [((1, 5), True), ((2, 3, 100), False), ((2, 768), False)])
def test_norm(ops, shape, centred):
    x, norm = normal(*shape, dtype=ops.dtype), make_norm(shape[-1], centred)
    assert_rounded(ops.norm(x, norm), normed(wide(x), norm), ops.dtype)


@pytest.mark.parametrize(("width", "biased"), [(257, True), (3072, False), (6144, True)])
def test_add_norm_of_a_stream_past_the_float16_limit(ops, width, biased):
    stream, norm = normal(2, width) * 1e5, make_norm(width, biased)
    values, bias = normal(2, width, dtype=ops.dtype, seed=3) * 1e4, normal(width, seed=4) * 1e4 if biased else None
    want = wide(stream) + (wide(values) + (wide(bias) if biased else 0)) * 0.22
    summed, result = ops.add_norm(stream, Branch(values, bias, 0.22), norm)
    assert_rounded(summed, want, mx.float32, floor=1e-2)
    assert_rounded(result, normed(want, norm), ops.dtype)


def test_layer_norm_of_a_row_with_a_large_mean(no_fallback):
    x, norm = normal(2, 257) + 1000, make_norm(257, centred=True)
    assert_rounded(MetalOps(mx.float32).norm(x, norm), normed(wide(x), norm), mx.float32, floor=1e-3)


def activated(x, activation):
    if activation.kind == "gelu_tanh":
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    if activation.kind == "swiglu":
        gate, up = np.split(x, 2, axis=-1)
        return gate * (1 + np.tanh(gate / 2)) / 2 * up
    gate, up = np.minimum(x[..., ::2], activation.limit), np.clip(x[..., 1::2], -activation.limit, activation.limit)
    return gate * (1 + np.tanh(1.702 * gate / 2)) / 2 * (up + 1)


@pytest.mark.parametrize(
    ("activation", "shape", "biased"),
    [
        (Activation("swiglu"), (3, 1, 600), False),
        (Activation("gegelu", 20), (2, 514), True),
        (Activation("gelu_tanh"), (2, 257), True),
    ],
)
def test_activate(ops, activation, shape, biased):
    x = (normal(*shape) ** 3 * 3).astype(ops.dtype)  # some so large that the exponential overflows
    bias = normal(shape[-1], dtype=ops.dtype) if biased else None
    want = activated(wide(x) + (wide(bias) if biased else 0), activation)
    assert_rounded(ops.activate(x, activation, bias), want, ops.dtype, floor=1e-5)
    assert np.isnan(wide(ops.activate(x * mx.nan, activation, bias))).all()


def test_no_tokens(ops):
    assert ops.norm(mx.zeros((0, 16)), make_norm(16, centred=False)).shape == (0, 16)


@given(
    tokens=st.integers(1, 3),
    heads=st.integers(2, 3),
    passing=st.integers(0, 2),
    size_and_normed=st.sampled_from([(8, 0), (96, 0), (128, 128), (576, 512)]),
    interleaved=st.booleans(),
)
def test_rotate_is_complex_multiplication(ops, tokens, heads, passing, size_and_normed, interleaved):
    size, width = size_and_normed
    pairs = np.arange(size).reshape(-1, 2).T if interleaved else np.arange(size).reshape(2, -1)
    real, imaginary = pairs[:, 1:]  # the first pair does not turn
    turns = 1.19 * np.exp(1j * wide(normal(tokens, len(real))) * 3)
    cos, sin, partners = np.ones((tokens, size)), np.zeros((tokens, size)), np.arange(size, dtype=np.uint32)
    cos[:, real] = cos[:, imaginary] = turns.real
    sin[:, real], sin[:, imaginary] = -turns.imag, turns.imag
    partners[real], partners[imaginary] = imaginary, real
    x = normal(tokens, heads + passing, size, dtype=ops.dtype)
    norm = Norm(normal(heads, width, seed=1), None, 1e-6) if width else None

    want = wide(x)
    turning = want[:, :heads]
    if norm:
        turning[..., :width] = normed(turning[..., :width], norm)
    product = (turning[..., real] + 1j * turning[..., imaginary]) * turns[:, None]
    turning[..., real], turning[..., imaginary] = product.real, product.imag
    assert_rounded(ops.rotate(x, Rotation(*map(mx.array, (cos, sin, partners))), heads, norm), want, ops.dtype)


@pytest.mark.parametrize(("tokens", "width", "outputs"), [(1, 2048, 64), (3, 300, 5), (8, 9, 1)])
def test_exact_linear(ops, tokens, width, outputs):
    x, weight = normal(tokens, width, dtype=ops.dtype), normal(outputs, width) / width**0.5
    assert_rounded(ops.exact_linear(x, Packed(DENSE, weight)), wide(x) @ wide(weight).T, mx.float32)
