"""The operations on a Mac's GPU: MLX's own, but for those that one kernel of ours does in place of several."""

from functools import partial

import mlx.core as mx

from mlx_run.archs.ops.metal import launches, samples
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation, Branch, Norm, Rotation, Routing
from mlx_run.quant.metal.kernel import Kernel
from mlx_run.quant.metal.products import MetalProducts
from mlx_run.quant.packed import Packed


class MetalOps(MetalProducts, Ops):
    def __init__(self, dtype: mx.Dtype) -> None:
        super().__init__(dtype)
        twin = Ops(dtype)
        self._softmax = Kernel("softmax", launches.softmax, twin.softmax, samples.softmax)
        self._route = Kernel("route", partial(launches.route, dtype), twin.route, samples.route)
        self._norm = Kernel("norm", partial(launches.norm, dtype), twin.norm, samples.norm)
        self._add_norm = Kernel("add_norm", partial(launches.add_norm, dtype), twin.add_norm, samples.add_norm)
        self._activate = Kernel("activate", launches.activate, twin.activate, samples.activate)
        self._rotate = Kernel("rotate", launches.rotate, twin.rotate, samples.rotate)
        self._exact_linear = Kernel("exact_linear", launches.exact_linear, twin.exact_linear, samples.exact_linear)

    def softmax(self, scores: mx.array, scale: float, mask: mx.array | None = None, causal: bool = False) -> mx.array:
        return self._softmax(scores, scale, mask, causal)

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        return self._route(logits, routing)

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        return self._norm(x, norm)

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        return self._add_norm(stream, branch, norm)

    def activate(self, x: mx.array, activation: Activation, bias: mx.array | None = None) -> mx.array:
        return self._activate(x, activation, bias)

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        return self._rotate(x, rotation, heads, norm)

    def exact_linear(self, x: mx.array, weight: Packed) -> mx.array:
        return self._exact_linear(x, weight)
