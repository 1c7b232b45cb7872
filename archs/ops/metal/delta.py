"""The gated delta net's kernel: its launch and its check."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops import recurrent
from mlx_run.archs.ops.specs import DeltaRule, Norm
from mlx_run.quant.metal.kernel import Kernel
from mlx_run.quant.metal.launch import Launch

LARGEST_HEAD = 128
"""The state of a larger one would not fit a threadgroup's registers."""
SAMPLE_TOKENS = 11
"""One chunk and part of the next."""


def kernel() -> Kernel[tuple[mx.array, mx.array]]:
    return Kernel("delta", launch, recurrent.delta, samples, reference=_token_by_token)


def try_delta(run: Callable[..., object], dtype: mx.Dtype) -> None:
    """Starts the check, at the head size of published models."""
    rule = DeltaRule(1, 2, 128, mx.zeros(2), mx.zeros(2), Norm(mx.zeros(128), None, 1e-6))
    run(mx.zeros((1, 512), dtype), mx.zeros((1, 772), dtype), mx.zeros((2, 128, 128)), rule)


def launch(u: mx.array, x: mx.array, state: mx.array, rule: DeltaRule) -> Launch | None:
    size, heads = rule.size, rule.value_heads
    if size % 8 or size > LARGEST_HEAD or rule.norm.bias is not None:
        return None
    inputs = {"u": u, "x": x, "state": state, "rates": rule.rates, "step_bias": rule.step_bias}
    return Launch(
        "archs/ops/metal/delta",
        {**inputs, "weight": rule.norm.weight, "eps": float(rule.norm.eps), "unit_eps": recurrent.UNIT_EPS},
        {"y": ((x.shape[0], heads * size), x.dtype), "after": (state.shape, mx.float32)},
        (("T", x.dtype), ("SIZE", size), ("KEY_HEADS", rule.key_heads), ("VALUE_HEADS", heads), ("TILED", rule.tiled)),
        4 * size,
        (heads, 1),
    )


def samples(
    u: mx.array, x: mx.array, state: mx.array, rule: DeltaRule
) -> Iterator[tuple[mx.array, mx.array, mx.array, DeltaRule]]:
    random = np.random.default_rng(0)

    def like(array: mx.array, tokens: int | None = None) -> mx.array:
        shape = array.shape if tokens is None else (tokens, array.shape[1])
        return mx.array(random.standard_normal(shape, np.float32)).astype(array.dtype)

    norm = Norm(like(rule.norm.weight), None, 1e-3)
    made = replace(rule, rates=-like(rule.rates).abs() / 8, step_bias=like(rule.step_bias), norm=norm)
    yield like(u, SAMPLE_TOKENS), like(x, SAMPLE_TOKENS), like(state), made


def _token_by_token(u: mx.array, x: mx.array, state: mx.array, rule: DeltaRule) -> tuple[mx.array, mx.array]:
    """MLX takes several tokens at once as products of matrices, which an M5 may round to fewer bits."""
    outputs = []
    for token in range(x.shape[0]):
        y, state = recurrent.delta(u[token : token + 1], x[token : token + 1], state, rule)
        outputs.append(y)
    return mx.concatenate(outputs), state
