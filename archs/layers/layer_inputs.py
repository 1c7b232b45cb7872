"""An embedding for each layer, beside the model's own."""

import math
from dataclasses import dataclass

import mlx.core as mx

from mlx_run.archs.layers.mlp import Linear
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Branch, Norm
from mlx_run.quant.packed import Packed


@dataclass(frozen=True, eq=False)
class LayerInputs:
    """Gives [tokens, layers * width]."""

    table: Packed
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops, embedded: mx.array, tokens: mx.array) -> mx.array:
        projected = self.projection(ops, embedded.astype(ops.activation_dtype))
        normed = ops.norm(projected.reshape(-1, self.norm.weight.size), self.norm).reshape(projected.shape)
        return ((normed + ops.lookup(self.table, tokens)) / math.sqrt(2)).astype(ops.activation_dtype)


@dataclass(frozen=True, eq=False)
class OwnInput:
    """The branch by which one layer takes in its share."""

    columns: slice
    gate: Linear
    projection: Linear
    norm: Norm

    def __call__(self, ops: Ops, stream: mx.array, inputs: mx.array) -> Branch:
        gated = ops.gate(inputs[:, self.columns], self.gate(ops, stream.astype(ops.activation_dtype)), "gelu_tanh")
        return Branch(self.projection(ops, gated), norm=self.norm)
