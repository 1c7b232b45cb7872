"""A layer: a mixer, through which tokens see earlier ones, and an MLP.

Only `Mixer.mix` may touch a state or know a position. All else is a pure function of arrays, which a GPU replays.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlx_run.archs.layers.cache import State
from mlx_run.archs.layers.experts import Experts
from mlx_run.archs.layers.mlp import Linear, Mlp
from mlx_run.archs.layers.rope import Rotary
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Branch, Norm, Rotation

Parts = tuple[Any, ...]
"""Arrays with a row for each token, or None."""


class Mixer(Protocol):
    @property
    def rotary(self) -> Rotary | None: ...

    @property
    def owner(self) -> "Mixer":
        """Whose state it reads: itself, or an earlier layer's mixer."""

    def new_state(self, ops: Ops) -> State: ...

    def project(self, ops: Ops, x: mx.array, rotations: Sequence[Rotation]) -> Parts: ...

    def mix(self, ops: Ops, parts: Parts, segments: Sequence[Segment]) -> Parts: ...

    def finish(self, ops: Ops, mixed: Parts) -> Branch: ...


@dataclass(frozen=True, eq=False)
class Layer:
    """A norm before each branch. A family of another shape overrides `leave`."""

    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp | Experts
    branch_scale: float = 1.0

    @property
    def idle_bytes(self) -> int:
        """Of the weights that one token does not read."""
        return self.mlp.idle_bytes

    def enter(
        self, ops: Ops, stream: mx.array, branch: Branch | None, rotations: Sequence[Rotation]
    ) -> tuple[mx.array, Parts]:
        """Up to the mixing. `branch` is the last layer's, whose sum shares a launch with this layer's norm."""
        stream, x = normed(ops, stream, branch, self.mixer_norm)
        return stream, self.mixer.project(ops, x, rotations)

    def leave(self, ops: Ops, stream: mx.array, mixed: Parts, inputs: mx.array | None) -> tuple[mx.array, Branch]:
        """From the mixing on. `inputs` is what the model's embedding gives to every layer, if anything."""
        stream, x = ops.add_norm(stream, self._scaled(self.mixer.finish(ops, mixed)), self.mlp_norm)
        return stream, self._scaled(self.mlp(ops, x))

    def _scaled(self, branch: Branch) -> Branch:
        return branch if self.branch_scale == 1 else branch._replace(scale=self.branch_scale)


@dataclass(frozen=True, eq=False)
class DraftHead:
    """One more layer, which from the model's last state at a position and the next token predicts the one after."""

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Linear
    layer: Layer
    norm: Norm


def normed(ops: Ops, stream: mx.array, branch: Branch | None, norm: Norm) -> tuple[mx.array, mx.array]:
    return (stream, ops.norm(stream, norm)) if branch is None else ops.add_norm(stream, branch, norm)
