"""Element-wise chains, each one launch on a GPU."""

import math
from collections.abc import Callable
from functools import wraps

import mlx.core as mx

from mlx_run.archs.ops.specs import Activation

Chain = Callable[..., mx.array]


def compiles() -> bool:
    """On a CPU, `mx.compile` would call a C++ compiler."""
    return mx.default_device() == mx.gpu


def fused(chain: Chain) -> Chain:
    compiled = mx.compile(chain, shapeless=True)
    return wraps(chain)(lambda *arguments: (compiled if compiles() else chain)(*arguments))


def _wide(x: mx.array, bias: mx.array | None) -> mx.array:
    return x.astype(mx.float32) if bias is None else x.astype(mx.float32) + bias


@fused
def _swiglu(gate: mx.array, up: mx.array, gate_bias: mx.array | None, up_bias: mx.array | None) -> mx.array:
    wide = _wide(gate, gate_bias)
    return (wide * mx.sigmoid(wide) * _wide(up, up_bias)).astype(gate.dtype)


@fused
def _gegelu(
    gate: mx.array, up: mx.array, gate_bias: mx.array | None, up_bias: mx.array | None, limit: float
) -> mx.array:
    wide = mx.minimum(_wide(gate, gate_bias), limit)
    return (wide * mx.sigmoid(1.702 * wide) * (mx.clip(_wide(up, up_bias), -limit, limit) + 1)).astype(gate.dtype)


@fused
def _gelu(x: mx.array, bias: mx.array | None) -> mx.array:
    wide = _wide(x, bias)
    return (wide * (1 + mx.erf(wide / math.sqrt(2))) / 2).astype(x.dtype)


@fused
def _gelu_tanh(x: mx.array, bias: mx.array | None) -> mx.array:
    wide = _wide(x, bias)
    # (1 + tanh(z)) / 2 is sigmoid(2z), which cannot give NaN for a large z.
    return (wide * mx.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide * wide * wide))).astype(x.dtype)


def activate(x: mx.array, activation: Activation, bias: mx.array | None) -> mx.array:
    if activation.kind == "gelu":
        return _gelu(x, bias)
    if activation.kind == "gelu_tanh":
        return _gelu_tanh(x, bias)
    half = x.shape[-1] // 2
    is_swiglu = activation.kind == "swiglu"
    gate, up = (slice(half), slice(half, None)) if is_swiglu else (slice(0, None, 2), slice(1, None, 2))
    operands = (x[..., gate], x[..., up], *((None, None) if bias is None else (bias[gate], bias[up])))
    return _swiglu(*operands) if is_swiglu else _gegelu(*operands, activation.limit)


@fused
def add_branch(stream: mx.array, values: mx.array, bias: mx.array | None, scale: float) -> mx.array:
    return stream + _wide(values, bias) * scale


@fused
def turn(x: mx.array, partners: mx.array, cos: mx.array, sin: mx.array) -> mx.array:
    return (x * cos + partners * sin).astype(x.dtype)
