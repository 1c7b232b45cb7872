"""Arguments for checking a kernel: from those of a real call, small and demanding ones that compile the same program.

No value of the real call is used, so a check evaluates none of the model's graph and gives the same verdict each time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    Branch,
    Convolution,
    LayerCache,
    Norm,
    Rotation,
    Routing,
    Span,
)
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
    first = branch.norm and made.norm_like(branch.norm)
    added = Branch(
        made.rows_like(branch.values),
        made.maybe(branch.bias),
        1 if branch.scale == 1 else 0.75,
        first,
        made.maybe(branch.gain),
    )
    yield made.rows_like(stream) + 0.5, added, made.norm_like(norm)


def activate(
    x: mx.array, activation: Activation, bias: mx.array | None, experts: mx.array | None
) -> Iterator[tuple[mx.array, Activation, mx.array | None, mx.array | None]]:
    made = _Maker()
    rows = made.rows_like(x) * 2
    if bias is not None and experts is not None:
        experts = made.indices((min(experts.size, CONSTANT_BELOW),), len(bias))
        rows = made.normal((experts.size, *x.shape[1:]), x.dtype) * 2
    yield rows, activation._replace(limit=3.0), made.maybe(bias), experts


def rotate(
    parts: Sequence[mx.array], bias: mx.array | None, rotation: Rotation, heads: int, norm: Norm | None
) -> Iterator[tuple[list[mx.array], mx.array | None, Rotation, int, Norm | None]]:
    made, (cos, sin, partners, gains) = _Maker(), rotation
    partners = mx.array(made.random.permutation(partners.size)).astype(partners.dtype)
    turn = Rotation(
        made.tokens_like(cos), made.tokens_like(sin), partners, None if gains is None else made.tokens_like(gains)
    )
    yield [made.tokens_like(part) for part in parts], made.maybe(bias), turn, heads, norm and made.norm_like(norm)


def route(logits: mx.array, routing: Routing) -> Iterator[tuple[mx.array, Routing]]:
    made = _Maker()
    bias, logit_bias = (None if each is None else made.like(each) / 8 for each in (routing.bias, routing.logit_bias))
    routing = replace(routing, bias=bias, logit_bias=logit_bias, expert_scales=made.maybe(routing.expert_scales))
    # Close enough that some logits fall within sparsemixer's band, and some outside it.
    yield made.rows_like(logits) / 4 + 1, replace(routing, scale=1.5, jitter=0.05)


def mix(
    outputs: mx.array, chosen: mx.array, weights: mx.array, biases: mx.array | None, apart: mx.array | None
) -> Iterator[tuple[mx.array, mx.array, mx.array, mx.array | None, mx.array | None]]:
    made = _Maker()
    weights, apart = made.tokens_like(weights), None if apart is None else made.tokens_like(apart)
    chosen = made.indices((len(weights), chosen.shape[1]), 1 if biases is None else len(biases))
    yield made.normal((chosen.size, outputs.shape[-1]), outputs.dtype), chosen, weights, made.maybe(biases), apart


def convolve(
    x: mx.array, history: mx.array, convolution: Convolution
) -> Iterator[tuple[mx.array, mx.array, Convolution]]:
    made = _Maker()
    convolution = replace(convolution, taps=made.like(convolution.taps))
    for rows in (made.rows_like(x), made.tokens_like(x)):
        yield rows, made.like(history), convolution


def attend(
    x: mx.array, spans: Sequence[Span], spec: AttentionSpec, sinks: mx.array | None
) -> Iterator[tuple[mx.array, list[Span], AttentionSpec, mx.array | None]]:
    """Every cache in use: with fewer keys than SIMD groups, and with more than one turn's."""
    made, starts = _Maker(), (0, 70, 2, 9, 33, 1, 5, 16)
    caches = (LayerCache(made.normal((spec.slots, start + 3, spec.head_size), x.dtype)) for start in starts)
    spans = [Span(cache, start, 1 + start % 2) for cache, start in zip(caches, starts, strict=True)]
    queries = made.normal((sum(span.count for span in spans), *x.shape[1:]), x.dtype)
    yield queries, spans, replace(spec, scale=spec.head_size**-0.5, window=spec.window and 40), made.maybe(sinks)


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

    def maybe(self, array: mx.array | None) -> mx.array | None:
        return None if array is None else self.like(array)

    def indices(self, shape: tuple[int, ...], limit: int) -> mx.array:
        return mx.array(self.random.integers(limit, size=shape, dtype=np.uint32))

    def tokens_like(self, array: mx.array) -> mx.array:
        """As many tokens, up to a number that leaves every array on its side of `CONSTANT_BELOW`."""
        return self.normal((min(len(array), CONSTANT_BELOW), *array.shape[1:]), array.dtype)

    def rows_like(self, array: mx.array) -> mx.array:
        """A few rows of the same width, on the same side of `CONSTANT_BELOW`."""
        width = array.shape[-1]
        return self.normal((array.size // width if array.size < CONSTANT_BELOW else CONSTANT_BELOW, width), array.dtype)

    def norm_like(self, norm: Norm) -> Norm:
        return Norm(self.like(norm.weight), self.maybe(norm.bias), 0.25)
