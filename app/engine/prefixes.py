"""Caches of finished replies, kept so that a later prompt that starts the same way need not be read again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_run.archs.network import Cache, Permit

MAX_KEPT = 8
SHORTEST_COPY = 16


@dataclass(eq=False)
class _Kept:
    tokens: NDArray[np.int64]
    cache: Cache


class PrefixCache:
    """Holds `budget` bytes at most, or the latest cache alone if that is larger. The least recent goes first."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._kept: list[_Kept] = []

    def keep(self, tokens: Sequence[int], cache: Cache) -> None:
        if not tokens:
            return
        new = _Kept(np.array(tokens), cache)
        self._kept = [old for old in self._kept if not _supersedes(new, old)] + [new]
        while self._kept[1:] and (self._kept[MAX_KEPT:] or sum(k.cache.nbytes for k in self._kept) > self._budget):
            self.drop_oldest()

    def drop_oldest(self) -> bool:
        """Whether there was one."""
        had_one = bool(self._kept)
        del self._kept[:1]
        return had_one

    def take(self, tokens: Sequence[int], length_class: int, permit: Permit) -> tuple[Cache, int] | None:
        """A cache of the caller's own and how many of the tokens it holds: never the last, whose logits are needed."""
        wanted = np.array(tokens[:-1])
        offers = [
            (kept.cache.resumes_at(_shared(kept.tokens, wanted)), kept)
            for kept in reversed(self._kept)
            if kept.cache.length_class == length_class
        ]
        usable = [(length, kept) for length, kept in offers if length]
        if not usable:
            return None
        length, kept = max(usable, key=lambda offer: offer[0])
        if length >= 0.75 * len(kept.tokens):  # its conversation goes on, and little of it is lost
            self._kept.remove(kept)
            return kept.cache, length
        return (kept.cache.copy(length, permit), length) if length >= SHORTEST_COPY else None


def _shared(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


def _supersedes(new: _Kept, old: _Kept) -> bool:
    length = len(old.tokens)
    return (
        new.cache.length_class == old.cache.length_class
        and _shared(new.tokens, old.tokens) == length
        and new.cache.resumes_at(length) == length
    )
