"""Rotary positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.archs.network import Segment
from mlx_run.archs.ops.specs import Rotation

AHEAD = 32
"""Positions for which the waves are worked out at once."""


@dataclass(frozen=True, eq=False)
class Rope:
    """A sequence longer than `limit` is in length class 1, at all its positions; any other is in class 0."""

    frequencies: NDArray[np.float64]
    """[classes, pairs]"""
    magnitudes: NDArray[np.float64]
    limit: int | None = None
    query_growth: tuple[float, int] | None = None
    """(b, n): a query at position p is multiplied by 1 + b * log(1 + p // n)."""


@dataclass(frozen=True)
class Pairing:
    """Where a head's rotating pairs lie: from `first` on, as neighbours or half the rotated width apart."""

    head_size: int
    pairs: int
    first: int = 0
    interleaved: bool = False

    @property
    def _members(self) -> tuple[slice, slice]:
        first, end = self.first, self.first + 2 * self.pairs
        if self.interleaved:
            return slice(first, end, 2), slice(first + 1, end, 2)
        return slice(first, first + self.pairs), slice(first + self.pairs, end)

    @cached_property
    def _partners(self) -> mx.array:
        (left, right), places = self._members, np.arange(self.head_size, dtype=np.uint32)
        places[left], places[right] = places[right].copy(), places[left].copy()
        return mx.array(places)

    def waves(self, cosines: NDArray[Any], sines: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """From [tokens, pairs] to a `Rotation`'s [tokens, head size]."""
        (left, right), shape = self._members, (len(cosines), self.head_size)
        cos, sin = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        cos[:, left] = cos[:, right] = cosines
        sin[:, left], sin[:, right] = -sines, sines
        return cos, sin

    def rotation(self, cos: NDArray[Any], sin: NDArray[Any], gains: mx.array | None = None) -> Rotation:
        return Rotation(mx.array(cos), mx.array(sin), self._partners, gains)


@dataclass(frozen=True)
class Rotary:
    """What a mixer needs of a pass's positions. Layers with equal ones share the work."""

    rope: Rope
    pairings: tuple[Pairing, ...]
    heads: tuple[int, int] = (0, 0)
    """How many of the turning heads are queries and keys, if the rope treats them differently."""

    def __call__(self, segments: Sequence[Segment]) -> tuple[Rotation, ...]:
        parts = [self._waves(each.cache.length_class, each.start, each.count) for each in segments]
        waves = parts[0] if len(parts) == 1 else [np.concatenate(alike) for alike in zip(*parts, strict=True)]
        gains = None
        if (growth := self.rope.query_growth) and (places := positions(segments)).max() >= growth[1]:
            of_queries = 1 + growth[0] * np.log1p(places // growth[1])
            gains = mx.array(np.stack([of_queries, np.ones(len(places))], 1).repeat(self.heads, 1), mx.float32)
        return tuple(each.rotation(waves[2 * i], waves[2 * i + 1], gains) for i, each in enumerate(self.pairings))

    def _waves(self, length_class: int, start: int, count: int) -> list[NDArray[Any]]:
        """Decoding takes rows of a table: NumPy's dozen calls would be an eighth of a step's time on the host."""
        if count > AHEAD:
            return _table.__wrapped__(self, length_class, start, count)
        first = start % AHEAD
        return [wave[first : first + count] for wave in _table(self, length_class, start - first, 2 * AHEAD)]


@lru_cache(maxsize=32)
def _table(rotary: Rotary, length_class: int, start: int, count: int) -> list[NDArray[Any]]:
    """The cosines and sines of each pairing in turn. Angles are float64: a float32 one is off by 0.01 at 100,000."""
    angles = np.arange(start, start + count)[:, None] * rotary.rope.frequencies[length_class]
    waves = [wave(angles) * rotary.rope.magnitudes[length_class] for wave in (np.cos, np.sin)]
    return [wave for pairing in rotary.pairings for wave in pairing.waves(*waves)]


def positions(segments: Sequence[Segment]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(segment.start, segment.start + segment.count) for segment in segments])
