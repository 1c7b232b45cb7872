"""Projections, and the dense MLP."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation, Branch
from mlx_run.quant.packed import Fused


@dataclass(frozen=True, eq=False)
class Linear:
    weights: Fused
    bias: mx.array | None = None

    def __call__(self, ops: Ops, x: mx.array) -> mx.array:
        return ops.linear(x, self.weights, self.bias)

    def branch(self, ops: Ops, x: mx.array) -> Branch:
        return Branch(ops.linear(x, self.weights), self.bias)


@dataclass(frozen=True, eq=False)
class Mlp:
    up: Linear
    activation: Activation
    down: Linear
    idle_bytes = 0

    def __call__(self, ops: Ops, x: mx.array) -> Branch:
        return Branch(ops.mlp(x, self.up.weights, self.up.bias, self.activation, self.down.weights), self.down.bias)
