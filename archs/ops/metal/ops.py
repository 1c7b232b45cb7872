"""The operations on a Mac's GPU: MLX's own, but for those that one kernel of ours does in place of several."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_run.archs.ops.metal import delta, launches, samples
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    Branch,
    Convolution,
    DeltaRule,
    Norm,
    Rotation,
    Routing,
    Span,
)
from mlx_run.quant.metal.kernel import Kernel
from mlx_run.quant.metal.products import MetalProducts
from mlx_run.quant.packed import Fused, Packed
from mlx_run.quant.planes import Planes

Run = tuple[mx.array, mx.array]


class MetalOps(MetalProducts, Ops):
    def __init__(self, dtype: mx.Dtype) -> None:
        super().__init__(dtype)
        twin = Ops(dtype)
        self._softmax = Kernel("softmax", launches.softmax, twin.softmax, samples.softmax)
        self._route = Kernel("route", partial(launches.route, dtype), twin.route, samples.route)
        self._norm = Kernel("norm", partial(launches.norm, dtype), twin.norm, samples.norm)
        self._add_norm = Kernel("add_norm", partial(launches.add_norm, dtype), twin.add_norm, samples.add_norm)
        self._activate = Kernel("activate", launches.activate, twin.activate, samples.activate)
        self._rotate = Kernel("rotate", launches.rotate, partial(_rotate_joined, twin), samples.rotate)
        self._mix = Kernel("mix", launches.mix, twin.mix, samples.mix)
        self._convolve = Kernel("convolve", launches.convolve, twin.convolve_run, samples.convolve)
        self._delta = delta.kernel()
        # These run outside a layer's pieces, but their shapes are fixed: all layers share a recording of each.
        self._replay_convolve = self.replayed(partial(_convolve, self._convolve))
        self._replay_delta = self.replayed(partial(_delta, self._delta))
        self._attend = Kernel("attend", launches.attend, super().attend_stored, samples.attend)
        self._exact_linear = Kernel("exact_linear", launches.exact_linear, twin.exact_linear, samples.exact_linear)

    def softmax(self, scores: mx.array, scale: float, mask: mx.array | None = None, causal: bool = False) -> mx.array:
        return self._softmax(scores, scale, mask, causal)

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        return self._route(logits, routing)

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return self._norm(x, norm)

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        return self._add_norm(stream, branch, norm)

    def activate(
        self, x: mx.array, activation: Activation, bias: mx.array | None = None, experts: mx.array | None = None
    ) -> mx.array:
        return self._activate(x, activation, bias, experts)

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        return self._rotate([x], None, rotation, heads, norm)

    def linear_rotated(
        self, x: mx.array, weights: Fused, bias: mx.array | None, rotation: Rotation, heads: int, norm: Norm | None
    ) -> mx.array:
        # Where there are planes, our product kernel lays all the results side by side at no cost.
        are_joined = any(isinstance(weight.form, Planes) for weight in weights)
        parts = [self.linear(x, weights)] if are_joined else [self.linear(x, (weight,)) for weight in weights]
        return self._rotate(parts, bias, rotation, heads, norm)

    def mix(
        self, outputs: mx.array, chosen: mx.array, weights: mx.array, biases: mx.array | None, apart: mx.array | None
    ) -> mx.array:
        return self._mix(outputs, chosen, weights, biases, apart)

    def convolve_run(self, x: mx.array, history: mx.array, convolution: Convolution) -> tuple[mx.array, mx.array]:
        return self._replay_convolve(x, history, *vars(convolution).values())

    def delta_run(self, u: mx.array, x: mx.array, state: mx.array, rule: DeltaRule) -> tuple[mx.array, mx.array]:
        return self._replay_delta(u, x, state, vars(rule) | {"norm": vars(rule.norm)})

    def attend_stored(
        self, x: mx.array, spans: Sequence[Span], spec: AttentionSpec, sinks: mx.array | None
    ) -> mx.array:
        return self._attend(x, spans, spec, sinks)

    def exact_linear(self, x: mx.array, weight: Packed) -> mx.array:
        return self._exact_linear(x, weight)


def _convolve(kernel: Kernel[Run], x: mx.array, history: mx.array, *convolution: Any) -> Run:
    return kernel(x, history, Convolution(*convolution))


def _delta(kernel: Kernel[Run], u: mx.array, x: mx.array, state: mx.array, rule: dict[str, Any]) -> Run:
    rule = rule | {"norm": Norm(**rule["norm"])}
    return kernel(u, x, state, DeltaRule(**rule))


def _rotate_joined(
    twin: Ops, parts: Sequence[mx.array], bias: mx.array | None, rotation: Rotation, heads: int, norm: Norm | None
) -> mx.array:
    x = mx.concatenate(list(parts), axis=-1)
    return twin.rotate(x if bias is None else x + bias, rotation, heads, norm)
