"""The state of an attention layer: its keys and values, all of them or those in its window."""

import math
from collections.abc import Sequence
from typing import Self

import mlx.core as mx

from mlx_run.archs.network import MAX_DRAFT, Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, LayerCache, Span

STEP = 256


class Keys(LayerCache):
    """Entries stay in order of position. With a window, those out of sight are dropped whenever the array fills."""

    def __init__(self, ops: Ops, spec: AttentionSpec) -> None:
        super().__init__(mx.array([]))
        self._ops, self._spec, self._capacity, self.horizon = ops, spec, 0, spec.window or math.inf
        self._position_bytes = spec.slots * spec.head_size * ops.dtype.size
        self._most = _rounded(spec.window + MAX_DRAFT + STEP // 2) if spec.window else 1 << 62
        """The capacity for decoding. A chunk of a prompt may need more."""

    @property
    def nbytes(self) -> int:
        return self._capacity * self._position_bytes

    def bytes_for(self, length: int, drafting: bool = False) -> int:
        return min(_rounded(length), self._most) * self._position_bytes

    def arrays(self) -> object:
        return self.entries

    def growth(self, start: int, count: int, expected: int) -> int | None:
        has_room = start + count <= self.first + self._capacity
        if has_room and self._capacity <= self._most:
            return None
        more = self._capacity_for(start, count, expected) - self._capacity
        return None if has_room and more >= 0 else more * self._position_bytes

    def reserve(self, start: int, count: int, expected: int) -> None:
        self._take(self, self._first_seen(start - MAX_DRAFT), start, self._capacity_for(start, count, expected))

    def copy(self, length: int) -> Self:
        twin = type(self)(self._ops, self._spec)
        if length:
            first = min(self._first_seen(length), length - 1)
            twin._take(self, first, length, length - first)
        return twin

    def _capacity_for(self, start: int, count: int, expected: int) -> int:
        end, first = start + count, self._first_seen(start - MAX_DRAFT)
        # A prompt gets its room at once. A reply grows by a share, so that copying stays linear in its length.
        wanted = expected + 1 if expected > end else end + start // 32
        return _rounded(max(end - first, self._most if first else min(wanted, self._most)))

    def _first_seen(self, position: int) -> int:
        return max(self.first, position + 1 - self._spec.window) if self._spec.window else 0

    def _take(self, source: "Keys", first: int, end: int, capacity: int) -> None:
        """Hold the source's positions [first, end) in a new array."""
        ops, spec, begin = self._ops, self._spec, first - source.first
        if end > first:
            self.entries = ops.copy_entries(source.entries, begin, begin + end - first, capacity)
        else:
            self.entries = ops.allocate((spec.slots, capacity, spec.head_size), ops.dtype)
        self.first, self._capacity = first, capacity


def spans(owner: object, segments: Sequence[Segment]) -> list[Span]:
    return [Span(each.cache.states[owner], each.start, each.count) for each in segments]  # type: ignore[attr-defined]


def _rounded(positions: int) -> int:
    return positions + -positions % STEP
