"""Rotary positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.archs.network import Segment
from mlx_run.archs.ops.specs import Rotation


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

    def rotation(self, cosines: NDArray[Any], sines: NDArray[Any], gains: mx.array | None = None) -> Rotation:
        (left, right), shape = self._members, (len(cosines), self.head_size)
        cos, sin = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        cos[:, left] = cos[:, right] = cosines
        sin[:, left], sin[:, right] = -sines, sines
        return Rotation(mx.array(cos), mx.array(sin), self._partners, gains)


@dataclass(frozen=True)
class Rotary:
    """What a mixer needs of a pass's positions. Layers with equal ones share the work."""

    rope: Rope
    pairings: tuple[Pairing, ...]
    heads: tuple[int, int] = (0, 0)
    """How many of the turning heads are queries and keys, if the rope treats them differently."""

    def __call__(self, segments: Sequence[Segment]) -> tuple[Rotation, ...]:
        classes = np.repeat([each.cache.length_class for each in segments], [each.count for each in segments])
        places = positions(segments)
        # In float64: a float32 angle is off by 0.01 at position 100,000.
        angles = places[:, None] * self.rope.frequencies[classes]
        cosines, sines = (wave(angles) * self.rope.magnitudes[classes, None] for wave in (np.cos, np.sin))
        gains = None
        if (growth := self.rope.query_growth) and places.max() >= growth[1]:
            of_queries = 1 + growth[0] * np.log1p(places // growth[1])
            gains = mx.array(np.stack([of_queries, np.ones(len(places))], 1).repeat(self.heads, 1), mx.float32)
        return tuple(pairing.rotation(cosines, sines, gains) for pairing in self.pairings)


def positions(segments: Sequence[Segment]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(segment.start, segment.start + segment.count) for segment in segments])
