"""The cache of one sequence: the state that each layer made for it, and snapshots of those that cannot go back."""

import math
from collections.abc import Sequence
from typing import Any, Protocol, Self

import mlx.core as mx

from mlx_run.archs.network import MAX_DRAFT, Permit, Segment


class State(Protocol):
    """What one layer remembers. It can always go back over drafted tokens; a snapshot of it is a copy."""

    @property
    def horizon(self) -> float:
        """While a sequence is no longer than this, the state can go back to any position."""

    @property
    def nbytes(self) -> int: ...

    def bytes_for(self, length: int, drafting: bool = False) -> int:
        """What it holds while a sequence of this length is decoded."""

    def growth(self, start: int, count: int, expected: int) -> int | None:
        """The bytes that `reserve` would add, or None if it need not be called."""

    def reserve(self, start: int, count: int, expected: int) -> None: ...

    def copy(self, length: int) -> Self:
        """As it was after so many tokens."""

    def arrays(self) -> Any: ...


States = dict[object, State]
"""By the mixers that own them."""


class LayerStates:
    """`horizon` is the whole model's, so that the first rank's share of a cache can answer for them all."""

    rewinds = True

    def __init__(self, states: States, horizon: float, length_class: int) -> None:
        self.states, self._horizon, self.length_class = states, horizon, length_class
        self._snapshots: dict[int, States] = {}
        self._floor = self._end = 0
        """Between these, a pass may start without a snapshot."""

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for states in (self.states, *self._snapshots.values()) for state in states.values())

    @property
    def snapshot_bytes(self) -> int:
        own = sum(state.bytes_for(1 << 31) for state in self._forgetful().values())
        return max(own, self._horizon < math.inf)

    @property
    def snapshots(self) -> list[int]:
        return sorted(self._snapshots)

    def arrays(self) -> list[Any]:
        return [state.arrays() for state in self.states.values()]

    def resumes_at(self, position: int) -> int:
        if position >= self._floor:
            return min(position, self._end)
        return max((taken for taken in self._snapshots if taken <= position), default=0)

    def snapshot(self, position: int, permit: Permit) -> None:
        assert self._floor <= position <= self._end
        if self._horizon < math.inf and position not in self._snapshots:
            self._snapshots[position] = _copied(self._forgetful(), position, permit)

    def forget(self, position: int) -> None:
        self._snapshots.pop(position, None)

    def reserve(self, start: int, count: int, expected: int, permit: Permit) -> None:
        if start < self._floor:
            self.states |= _copied(self._snapshots[start] if start else self._forgetful(), start, permit)
            self._floor = start
        if start < self._end:
            self._snapshots, self._end = self._snapshots_to(start), start
        growths = [(state, state.growth(start, count, expected)) for state in self.states.values()]
        if growing := [(state, more) for state, more in growths if more is not None]:
            permit(sum(more for _, more in growing))
            for state, _ in growing:
                state.reserve(start, count, expected)

    def advance(self, segment: Segment) -> None:
        """Note a pass."""
        self._end = segment.start + segment.count
        if self._end > self._horizon:
            revocable = MAX_DRAFT if segment.drafted == segment.count else segment.drafted
            self._floor = max(self._floor, self._end - revocable)

    def copy(self, length: int, permit: Permit) -> "LayerStates":
        states = self.states | (self._snapshots[length] if 0 < length < self._floor else {})
        twin = LayerStates(_copied(states, length, permit), self._horizon, self.length_class)
        twin._snapshots, twin._end = self._snapshots_to(length), length
        twin._floor = length if length > self._horizon else 0
        return twin

    def _forgetful(self) -> States:
        return {owner: state for owner, state in self.states.items() if state.horizon < math.inf}

    def _snapshots_to(self, position: int) -> dict[int, States]:
        return {taken: states for taken, states in self._snapshots.items() if taken <= position}


def states_of(owner: object, segments: Sequence[Segment]) -> list[Any]:
    return [segment.cache.states[owner] for segment in segments]  # type: ignore[attr-defined]


def _copied(states: States, length: int, permit: Permit) -> States:
    permit(sum(state.bytes_for(length) for state in states.values()))
    copies = {owner: state.copy(length) for owner, state in states.items()}
    # Until then they would keep their sources alive, which a GPU could not write in place.
    mx.async_eval([state.arrays() for state in copies.values()])  # type: ignore[no-untyped-call]
    return copies
