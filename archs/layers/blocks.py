"""The parts from which families are built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import mlx.core as mx

from mlx_run.archs.layers.rope import Pairing
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation, AttentionSpec, Branch, Norm, Rotation, Routing, Span
from mlx_run.quant.packed import Fused, Packed

Rotations = Callable[[Pairing], Rotation]
"""The rotation of a pass's tokens, for heads laid out in a given way."""


@dataclass(frozen=True, eq=False)
class Linear:
    weights: Fused
    bias: mx.array | None = None


class AttentionBlock(Protocol):
    @property
    def spec(self) -> AttentionSpec: ...

    def __call__(self, ops: Ops, x: mx.array, spans: Sequence[Span], rotations: Rotations) -> mx.array: ...

    @property
    def output(self) -> Linear: ...


@dataclass(frozen=True, eq=False)
class Attention:
    """`qkv` gives all the queries, then the keys, then the values. The caller applies `output`."""

    spec: AttentionSpec
    qkv: Linear
    output: Linear
    pairing: Pairing | None
    head_norm: Norm | None = None

    def __call__(self, ops: Ops, x: mx.array, spans: Sequence[Span], rotations: Rotations) -> mx.array:
        spec = self.spec
        heads = ops.linear_heads(x, self.qkv.weights, self.qkv.bias, spec.head_size)
        if self.pairing:
            heads = ops.rotate(heads, rotations(self.pairing), spec.heads + spec.kv_heads, self.head_norm)
        return ops.attend(heads, spans, spec)


@dataclass(frozen=True, eq=False)
class Mlp:
    up: Linear
    activation: Activation
    down: Linear

    def __call__(self, ops: Ops, x: mx.array) -> Branch:
        return Branch(ops.mlp(x, self.up.weights, self.up.bias, self.activation, self.down.weights), self.down.bias)


@dataclass(frozen=True, eq=False)
class Experts:
    router: Packed
    routing: Routing
    gate_up: Fused
    down: Fused
    shared: Mlp | None = None
    """A shared expert that could not join the stack."""

    @property
    def idle_bytes(self) -> int:
        """Of the experts that one token does not use."""
        stacked, used = self.down[0].shape[0], self.routing.count + (self.routing.shared is not None)
        return sum(stack.nbytes for stack in (*self.gate_up, *self.down)) * (stacked - used) // stacked

    def __call__(self, ops: Ops, x: mx.array) -> Branch:
        chosen, weights = ops.route(ops.exact_linear(x, self.router), self.routing)
        mixed = ops.experts(x, self.gate_up, self.down, chosen, weights)
        return Branch(mixed if self.shared is None else mixed + self.shared(ops, x).values)


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Norm
    attention: AttentionBlock
    mlp_norm: Norm
    mlp: Mlp | Experts
