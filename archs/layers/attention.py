"""Attention with grouped queries."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_run.archs.layers.keys import Keys, spans
from mlx_run.archs.layers.layer import Parts
from mlx_run.archs.layers.mlp import Linear
from mlx_run.archs.layers.rope import Rotary
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, Branch, Norm, Rotation


@dataclass(frozen=True, eq=False)
class Attention:
    """`qkv` gives all the queries, then the keys, then the values, then any gates.

    With a `source`, it gives only queries, which attend to that earlier layer's keys and values.
    """

    spec: AttentionSpec
    qkv: Linear
    output: Linear
    rotary: Rotary | None
    head_norm: Norm | None = None
    sinks: mx.array | None = None
    gated: bool = False
    source: "Attention | None" = None

    @property
    def owner(self) -> "Attention":
        return self.source or self

    def new_state(self, ops: Ops) -> Keys:
        return Keys(ops, self.spec)

    def project(self, ops: Ops, x: mx.array, rotations: Sequence[Rotation]) -> Parts:
        if not rotations:
            return (self.qkv(ops, x),)
        turning = self.spec.heads + self.spec.kv_heads * self.spec.stores
        return (ops.linear_rotated(x, self.qkv.weights, self.qkv.bias, rotations[0], turning, self.head_norm),)

    def mix(self, ops: Ops, parts: Parts, segments: Sequence[Segment]) -> Parts:
        attended = ops.attend(parts[0], spans(self.source or self, segments), self.spec, None, self.sinks)
        return (attended, parts[0]) if self.gated else (attended,)

    def finish(self, ops: Ops, mixed: Parts) -> Branch:
        return self.output.branch(ops, ops.gate(*mixed) if self.gated else mixed[0])
