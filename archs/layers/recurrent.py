"""Mixers whose state has a fixed size: the gated delta net and the short convolution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, Self

import mlx.core as mx

from mlx_run.archs.layers.cache import states_of
from mlx_run.archs.layers.layer import Parts
from mlx_run.archs.layers.mlp import Linear
from mlx_run.archs.network import MAX_DRAFT, Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Branch, Convolution, DeltaRule, Rotation

Held = tuple[mx.array, ...]
"""One sequence's arrays. They are never changed in place."""
Layouts = list[tuple[tuple[int, ...], mx.Dtype]]


@dataclass(frozen=True, eq=False)
class RecurrentMixer(ABC):
    input: Linear
    convolution: Convolution
    output: Linear
    rotary = None

    @property
    def owner(self) -> Self:
        return self

    def new_state(self, ops: Ops) -> "Recurrence":
        return Recurrence(ops, self)

    def project(self, ops: Ops, x: mx.array, rotations: Sequence[Rotation]) -> Parts:
        return (self.input(ops, x),)

    def mix(self, ops: Ops, parts: Parts, segments: Sequence[Segment]) -> Parts:
        x, states, row = parts[0], states_of(self, segments), 0
        before = [state.at(segment.start) for state, segment in zip(states, segments, strict=True)]
        y, after = self.run(ops, x, before, [segment.count for segment in segments])
        for state, segment, old, new in zip(states, segments, before, after, strict=True):
            state.advance(segment, old, new, x, row)
            row += segment.count
        return (y,)

    def finish(self, ops: Ops, mixed: Parts) -> Branch:
        return self.output.branch(ops, mixed[0])

    def layouts(self, ops: Ops) -> Layouts:
        channels, reach = self.convolution.taps.shape
        return [((reach - 1, channels), ops.activation_dtype)]

    @abstractmethod
    def run(self, ops: Ops, x: mx.array, held: list[Held], counts: list[int]) -> tuple[mx.array, list[Held]]: ...


class ShortConvolution(RecurrentMixer):
    def run(self, ops: Ops, x: mx.array, held: list[Held], counts: list[int]) -> tuple[mx.array, list[Held]]:
        y, histories = ops.convolve(x, [each[0] for each in held], counts, self.convolution)
        return y, [(history,) for history in histories]


@dataclass(frozen=True, eq=False)
class DeltaNet(RecurrentMixer):
    """`input` gives q, k, v, z, b and a."""

    rule: DeltaRule

    def layouts(self, ops: Ops) -> Layouts:
        return [*super().layouts(ops), ((self.rule.value_heads, self.rule.size, self.rule.size), mx.float32)]

    def run(self, ops: Ops, x: mx.array, held: list[Held], counts: list[int]) -> tuple[mx.array, list[Held]]:
        histories, matrices = zip(*held, strict=True)
        u, new_histories = ops.convolve(x, histories, counts, self.convolution)
        y, new_matrices = ops.delta(u, x, matrices, counts, self.rule)
        return y, list(zip(new_histories, new_matrices, strict=True))


class _Pass(NamedTuple):
    start: int
    before: Held
    inputs: mx.array
    row: int


class Recurrence:
    """To take drafts back, it keeps what it held before their pass, and runs the accepted rows again."""

    horizon = 0

    def __init__(self, ops: Ops, mixer: RecurrentMixer) -> None:
        self._ops, self._mixer, self._end = ops, mixer, 0
        self._size = sum(prod(shape) * dtype.size for shape, dtype in mixer.layouts(ops))
        self._held: Held = ()
        self._drafts: list[_Pass] = []

    @property
    def nbytes(self) -> int:
        return self._size * (bool(self._held) + len(self._drafts))

    def bytes_for(self, length: int, drafting: bool = False) -> int:
        return self._size * (1 + drafting)

    def arrays(self) -> Held:
        return self._held

    def growth(self, start: int, count: int, expected: int) -> int | None:
        return None if self._held else self._size

    def reserve(self, start: int, count: int, expected: int) -> None:
        self._held = tuple(self._ops.allocate(*layout) for layout in self._mixer.layouts(self._ops))

    def copy(self, length: int) -> "Recurrence":
        twin = Recurrence(self._ops, self._mixer)
        twin._held, twin._end = self.at(length) if length else (), length
        return twin

    def at(self, position: int) -> Held:
        if position == self._end:
            return self._held
        start, before, inputs, row = next(each for each in reversed(self._drafts) if each.start <= position)
        if not (kept := position - start):
            return before
        return self._mixer.run(self._ops, inputs[row : row + kept], [before], [kept])[1][0]

    def advance(self, segment: Segment, before: Held, after: Held, inputs: mx.array, row: int) -> None:
        start = segment.start
        self._held, self._end = after, start + segment.count
        earlier = [each for each in self._drafts if each.start < start] if segment.drafted == segment.count else []
        self._drafts = [*earlier[-MAX_DRAFT:], _Pass(start, before, inputs, row)] if segment.drafted else []
