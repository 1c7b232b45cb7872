"""Element-wise chains, each one launch on a GPU."""

import math
from collections.abc import Callable
from functools import wraps

import mlx.core as mx

from mlx_run.archs.ops.specs import Activation, Function
from mlx_run.archs.ops.threads import tidy_at_thread_end

Chain = Callable[..., mx.array]


def compiles() -> bool:
    """On a CPU, `mx.compile` would call a C++ compiler."""
    return mx.default_device() == mx.gpu


def fused(chain: Chain) -> Chain:
    compiled = mx.compile(chain, shapeless=True)

    @wraps(chain)
    def run(*arguments: object) -> mx.array:
        if not compiles():
            return chain(*arguments)
        tidy_at_thread_end()
        return compiled(*arguments)

    return run


def _wide(x: mx.array, bias: mx.array | None) -> mx.array:
    return x.astype(mx.float32) if bias is None else x.astype(mx.float32) + bias


FUNCTIONS: dict[str, Chain] = {
    "identity": lambda x: x,
    "sigmoid": mx.sigmoid,
    "silu": lambda x: x * mx.sigmoid(x),
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    # (1 + tanh(z)) / 2 is sigmoid(2z), which cannot give NaN for a large z.
    "gelu_tanh": lambda x: x * mx.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "squared_relu": lambda x: mx.square(mx.maximum(x, 0)),
}
GATE_FUNCTIONS: dict[str, Function] = {"swiglu": "silu", "geglu": "gelu_tanh"}


@fused
def _apply(x: mx.array, bias: mx.array | None, function: Function) -> mx.array:
    return FUNCTIONS[function](_wide(x, bias)).astype(x.dtype)


@fused
def gated(
    gate: mx.array, up: mx.array, gate_bias: mx.array | None, up_bias: mx.array | None, function: Function
) -> mx.array:
    return (FUNCTIONS[function](_wide(gate, gate_bias)) * _wide(up, up_bias)).astype(up.dtype)


@fused
def _gegelu(
    gate: mx.array, up: mx.array, gate_bias: mx.array | None, up_bias: mx.array | None, limit: float
) -> mx.array:
    wide = mx.minimum(_wide(gate, gate_bias), limit)
    return (wide * mx.sigmoid(1.702 * wide) * (mx.clip(_wide(up, up_bias), -limit, limit) + 1)).astype(gate.dtype)


def activate(x: mx.array, activation: Activation, bias: mx.array | None) -> mx.array:
    kind, half = activation.kind, x.shape[-1] // 2
    if kind in FUNCTIONS:
        return _apply(x, bias, kind)
    gate, up = (slice(0, None, 2), slice(1, None, 2)) if kind == "gegelu" else (slice(half), slice(half, None))
    operands = (x[..., gate], x[..., up], *((None, None) if bias is None else (bias[..., gate], bias[..., up])))
    if kind in ("gegelu", "gegelu_halves"):
        return _gegelu(*operands, activation.limit)
    return gated(*operands, GATE_FUNCTIONS[kind])


@fused
def add_branch(
    stream: mx.array, values: mx.array, bias: mx.array | None, scale: float, gain: mx.array | None
) -> mx.array:
    summed = stream + _wide(values, bias) * scale
    return summed if gain is None else summed * gain


@fused
def turn(x: mx.array, partners: mx.array, cos: mx.array, sin: mx.array, gains: mx.array | None) -> mx.array:
    turned = x * cos + partners * sin
    return (turned if gains is None else turned * gains).astype(x.dtype)


@fused
def soft_cap(x: mx.array, cap: float) -> mx.array:
    return mx.tanh(x.astype(mx.float32) / cap) * cap
