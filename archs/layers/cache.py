"""The attention cache of one sequence."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_run.archs.network import Permit
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, LayerCache

STEP = 256


class AttentionCache:
    """Entries stay in order of position. With a window, those out of sight are dropped whenever the arrays fill."""

    rewinds = True

    def __init__(self, ops: Ops, specs: Sequence[AttentionSpec], regime: int) -> None:
        self.regime = regime
        self._ops, self._specs, self._window = ops, specs, specs[0].window
        self._first = self._capacity = 0
        self.layers: list[LayerCache] = []

    @property
    def nbytes(self) -> int:
        return self._capacity * bytes_per_position(self._specs, self._ops.dtype)

    def arrays(self) -> list[mx.array]:
        return [layer.entries for layer in self.layers]

    def can_resume(self, position: int) -> bool:
        return self._first <= self._first_needed(position)

    def reserve(self, start: int, count: int, expected: int, permit: Permit) -> None:
        end = start + count
        if end <= self._first + self._capacity:
            return
        first = self._first_needed(start)
        # A prompt gets its room at once. A reply grows by an eighth, so that copying stays linear in its length.
        capacity = (expected + 1 if expected > end else end + start // 8) - first
        if self._window:
            capacity = min(capacity, self._window + count + STEP // 2)
        self._move(self, first, start, capacity + -capacity % STEP, permit)

    def copy(self, length: int, permit: Permit) -> "AttentionCache":
        twin, first = AttentionCache(self._ops, self._specs, self.regime), self._first_needed(length)
        twin._move(self, first, length, (length - first) // STEP * STEP + STEP, permit)
        return twin

    def _first_needed(self, position: int) -> int:
        return max(0, position + 1 - self._window) if self._window else 0

    def _move(self, source: "AttentionCache", first: int, end: int, capacity: int, permit: Permit) -> None:
        """Hold the source's positions [first, end) in new arrays."""
        permit((capacity - self._capacity) * bytes_per_position(self._specs, self._ops.dtype))
        ops, begin = self._ops, first - source._first
        for index, spec in enumerate(self._specs):  # one layer at a time, so that old and new never both exist whole
            if end > first:
                entries = ops.copy_entries(source.layers[index].entries, begin, begin + end - first, capacity)
            else:
                entries = ops.allocate((spec.slots, capacity, spec.head_size), ops.dtype)
            self.layers[index : index + 1] = [LayerCache(entries, first)]
        self._first, self._capacity = first, capacity


def bytes_per_position(specs: Sequence[AttentionSpec], dtype: mx.Dtype) -> int:
    return sum(spec.slots * spec.head_size for spec in specs) * dtype.size
