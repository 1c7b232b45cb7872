"""Arguments for checking a kernel: from those of a real call, small and demanding ones that compile the same program.

No value of the real call is used, so a check evaluates none of the model's graph and gives the same verdict each time.
"""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops.specs import Activation, Branch, Norm, Rotation, Routing
from mlx_run.quant.metal.kernel import CONSTANT_BELOW
from mlx_run.quant.packed import Packed

# Rows shorter than a SIMD group, and rows that take the largest threadgroup round its loop twice.
SOFTMAX_SHAPES = ((2, 3, 5), (2, 2, 2500))


def softmax(
    scores: mx.array, scale: float, mask: mx.array | None, causal: bool
) -> Iterator[tuple[mx.array, float, mx.array | None, bool]]:
    is_small = (scores if mask is None else mask).size < CONSTANT_BELOW
    for shape in [tuple(min(n, CONSTANT_BELOW) for n in scores.shape)] if is_small else SOFTMAX_SHAPES:
        made = _Maker()
        values = made.normal(shape, mx.float32) * 4
        values[0] *= mx.finfo(scores.dtype).max / 32
        seen = None
        if mask is not None:
            seen = made.normal(shape[-mask.ndim if is_small else -2 :], mx.float32) < 0.5
            seen[0] = False
        yield values.astype(scores.dtype), 0.5, seen, causal


def norm(x: mx.array, norm: Norm) -> Iterator[tuple[mx.array, Norm]]:
    made = _Maker()
    yield made.rows_like(x) + 0.5, made.norm_like(norm)


def add_norm(stream: mx.array, branch: Branch, norm: Norm) -> Iterator[tuple[mx.array, Branch, Norm]]:
    made = _Maker()
    bias = None if branch.bias is None else made.like(branch.bias)
    yield made.rows_like(stream) + 0.5, Branch(made.rows_like(branch.values), bias, 0.75), made.norm_like(norm)


def activate(
    x: mx.array, activation: Activation, bias: mx.array | None
) -> Iterator[tuple[mx.array, Activation, mx.array | None]]:
    made = _Maker()
    yield made.rows_like(x) * 2, activation._replace(limit=3.0), None if bias is None else made.like(bias)


def rotate(
    x: mx.array, rotation: Rotation, heads: int, norm: Norm | None
) -> Iterator[tuple[mx.array, Rotation, int, Norm | None]]:
    made = _Maker()
    partners = mx.array(made.random.permutation(x.shape[-1])).astype(rotation.partners.dtype)
    turn = Rotation(made.rows_like(rotation.cos), made.rows_like(rotation.sin), partners)
    numbers = made.normal((turn.cos.shape[0], *x.shape[1:]), x.dtype)
    yield numbers, turn, heads, None if norm is None else made.norm_like(norm)


def route(logits: mx.array, routing: Routing) -> Iterator[tuple[mx.array, Routing]]:
    made = _Maker()
    bias = None if routing.bias is None else made.like(routing.bias) / 8
    # Close enough that some logits fall within sparsemixer's band, and some outside it.
    yield made.rows_like(logits) / 4 + 1, replace(routing, bias=bias, scale=1.5, jitter=0.05)


def exact_linear(x: mx.array, weight: Packed) -> Iterator[tuple[mx.array, Packed]]:
    made = _Maker()
    # Eighths are exact in TF32, in which an M5 may run the twin.
    numbers, factors = ((made.rows_like(array) * 8).round() / 8 for array in (x, weight.codes))
    yield numbers, replace(weight, codes=factors)


class _Maker:
    """NumPy's generator, because drawing from MLX's would change what a user's seed gives."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)

    def normal(self, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return mx.array(self.random.standard_normal(shape, np.float32)).astype(dtype)

    def like(self, array: mx.array) -> mx.array:
        return self.normal(array.shape, array.dtype)

    def rows_like(self, array: mx.array) -> mx.array:
        """A few rows of the same width, on the same side of `CONSTANT_BELOW`."""
        width = array.shape[-1]
        return self.normal((array.size // width if array.size < CONSTANT_BELOW else CONSTANT_BELOW, width), array.dtype)

    def norm_like(self, norm: Norm) -> Norm:
        return Norm(self.like(norm.weight), None if norm.bias is None else self.like(norm.bias), 0.25)
