"""A network's caches, in use and kept, so that a prompt that starts as another did need not be read again."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
from numpy.typing import NDArray

from mlx_run.app.system.memory import Budget
from mlx_run.archs.network import Cache, Network, Segment
from mlx_run.errors import MemoryLimitError
from mlx_run.quant.buffers import clear_cache

MEMORY_SHARE = 1 / 4
MAX_KEPT = 16
MAX_SNAPSHOTS = 6
SHORTEST_COPY = 16
"""Fewer tokens than this are worth neither a copy nor a snapshot."""
REPLY_OPENING = 5
"""A template may write this many tokens before a reply and leave them out of the next prompt."""
QUESTION = 256
"""A long prompt may come again with another question in this many last tokens."""
BLOCK = 512
"""A repeatable reading goes by whole blocks of this many tokens."""


class Fork(IntEnum):
    """Why a later prompt may depart from this one at some position. The snapshots of the lowest go first."""

    GUESS = 0
    TOOL_TURN = 1
    USER_TURN = 2
    SYSTEM_PROMPT = 3


@dataclass(eq=False)
class Reading:
    """A sequence, and a cache that holds the first `fed` of its tokens."""

    tokens: list[int]
    """Its owner adds to them."""
    cache: Cache
    fed: int
    forks: dict[int, Fork]
    is_repeatable: bool
    """Whether its passes are the same each time, whatever was cached: a GPU rounds by the size of a pass."""

    def __post_init__(self) -> None:
        self.ids, self.prompt_length, self.priority = np.array(self.tokens), len(self.tokens), 0

    @property
    def next_stop(self) -> int:
        """Where the next pass must end at the latest."""
        if self.is_repeatable:
            return min(len(self.tokens), self.fed // BLOCK * BLOCK + BLOCK)
        return min((position for position in self.forks if position > self.fed), default=len(self.tokens))


class PrefixCache:
    """Keeps a share of the free memory at most, or one cache alone if that is larger.

    A kept cache lasts until as many tokens as it holds have been dropped before it, so short requests displace each
    other and not a long prompt.
    """

    def __init__(self, network: Network, budget: Budget) -> None:
        self._network, self._budget = network, budget
        self._limit = int(budget.headroom() * MEMORY_SHARE)
        self._open: list[Reading] = []
        self._kept: list[Reading] = []
        self._floor, self._has_grown = 0, False
        self.nbytes = 0
        """Of all its caches when they last changed, for any thread to read."""

    def is_worth_waiting(self, tokens: list[int], is_repeatable: bool) -> bool:
        """Whether another reading is on its way through a start that it shares with these tokens."""
        for other in self._open:
            if other.fed < other.prompt_length and self._serves(other, len(tokens), is_repeatable):
                length = _usable(shared_length(other.ids, np.array(tokens[:-1])), is_repeatable)
                if length >= other.fed + SHORTEST_COPY:
                    _add_fork(other, length, Fork.USER_TURN)
                    return True
        return False

    def open(
        self, tokens: list[int], forks: Mapping[int, Fork], is_repeatable: bool = False, afresh: bool = False
    ) -> Reading:
        """With as many of the tokens as some cache has: never the last, whose logits are needed."""
        wanted, count = np.array(tokens[:-1]), len(tokens)
        others = [each for each in self._open + self._kept if not afresh and self._serves(each, count, is_repeatable)]
        shares = {each: min(shared_length(each.ids, wanted), each.fed) for each in reversed(others)}
        offers = {each: each.cache.resumes_at(_usable(share, is_repeatable)) for each, share in shares.items()}
        source = max(offers, key=offers.__getitem__, default=None)
        if source and (cache := self._take(source, shares[source], offers[source], count)):
            inherited = {position: source.forks[position] for position in cache.snapshots if position <= offers[source]}
            reading = Reading(tokens, cache, offers[source], inherited, is_repeatable)
        else:
            reading = Reading(tokens, self._network.new_cache(self._network.length_class(count)), 0, {}, is_repeatable)
        for position, why in forks.items():
            _add_fork(reading, position, why)
        guesses = {max(shares.values(), default=0): Fork.USER_TURN, count - 1: Fork.TOOL_TURN}
        for position, why in (guesses | {count - QUESTION: Fork.GUESS}).items():
            nearest = max(each for each in (reading.fed, *reading.forks, position - 2 * QUESTION) if each <= position)
            if position - nearest >= (2 * QUESTION if why is Fork.GUESS else SHORTEST_COPY) and position > reading.fed:
                _add_fork(reading, position, why)
        self._open.append(reading)
        return reading

    def reserve(self, reading: Reading, count: int, wanted: int, drafted: int = 0, skip: int = 0) -> Segment:
        """Room for a pass that starts `skip` drafted tokens past what has been fed."""
        start = reading.fed + skip
        length = max(len(reading.tokens), start + 1)
        reading.cache.reserve(start, count, length, partial(self.permit, length))
        if self._has_grown:
            self._count()
        return Segment(reading.cache, start, count, wanted, drafted)

    def advance(self, reading: Reading, segment: Segment) -> None:
        """The segment's pass has been built. A state that cannot be rewound is saved if it ended at a fork."""
        cache, reading.fed = reading.cache, segment.start + segment.count - segment.drafted
        if reading.fed in reading.forks:
            most = min(max(self._limit // cache.snapshot_bytes, 1), MAX_SNAPSHOTS)
            for position in sorted(cache.snapshots, key=lambda each: (reading.forks[each], each))[::-1][most - 1 :]:
                cache.forget(position)
            with suppress(MemoryLimitError):  # the reply can do without
                cache.snapshot(reading.fed, partial(self.permit, len(reading.tokens)))

    def close(self, reading: Reading, keep: bool = True) -> None:
        self._open.remove(reading)
        for position in set(reading.cache.snapshots) - reading.forks.keys():  # it was closed before its first pass
            reading.cache.forget(position)
        if reading.is_repeatable:
            reading.fed = _usable(min(reading.fed, reading.prompt_length), True)
        if keep and reading.fed:
            reading.ids, reading.priority = np.array(reading.tokens[: reading.fed]), self._floor + reading.fed
            self._kept = [old for old in self._kept if not _supersedes(reading, old)] + [reading]
        while self._kept[1:] and (self._kept[MAX_KEPT:] or sum(k.cache.nbytes for k in self._kept) > self._limit):
            self._drop_one()
        self._count()

    def forget(self) -> None:
        self._kept.clear()
        self._count()

    def permit(self, length: int, more: int) -> None:
        self._has_grown = True
        clear_cache()
        while self._kept and more > self._budget.headroom():
            self._drop_one()
            clear_cache()
        self._budget.check_cache_fits(length, more)

    def _serves(self, other: Reading, length: int, is_repeatable: bool) -> bool:
        is_alike = other.cache.length_class == self._network.length_class(length)
        return is_alike and (other.is_repeatable or not is_repeatable)

    def _take(self, source: Reading, shared: int, length: int, expected: int) -> Cache | None:
        """The source's own cache if its conversation goes on or there is no room for two; otherwise a copy."""
        is_worth_it, fits = length >= SHORTEST_COPY, source.cache.nbytes <= self._budget.headroom()
        if length and source in self._kept and (_goes_on(source, shared) or (is_worth_it and not fits)):
            self._kept.remove(source)
            return source.cache
        return source.cache.copy(length, partial(self.permit, expected)) if is_worth_it else None

    def _count(self) -> None:
        self.nbytes, self._has_grown = sum(each.cache.nbytes for each in self._open + self._kept), False

    def _drop_one(self) -> None:
        least = min(self._kept, key=lambda each: each.priority)
        self._kept.remove(least)
        self._floor = least.priority


def shared_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if differences.size else length


def _usable(length: int, is_repeatable: bool) -> int:
    return length // BLOCK * BLOCK if is_repeatable else length


def _add_fork(reading: Reading, position: int, why: Fork) -> None:
    position = _usable(position, reading.is_repeatable)
    if reading.cache.snapshot_bytes and 0 < position < reading.prompt_length:
        reading.forks[position] = max(why, reading.forks.get(position, why))


def _goes_on(old: Reading, shared: int) -> bool:
    """Whether a sequence that shares so much with it has all of its prompt, and so loses only its reply."""
    last_forks = [position for position in old.forks if position > old.prompt_length - SHORTEST_COPY]
    return shared >= max(1, min(old.fed, old.prompt_length - REPLY_OPENING, *last_forks))


def _supersedes(new: Reading, old: Reading) -> bool:
    shared = shared_length(new.ids, old.ids)
    is_alike = (new.cache.length_class, new.is_repeatable) == (old.cache.length_class, old.is_repeatable)
    return is_alike and _goes_on(old, shared) and new.cache.resumes_at(shared) >= old.cache.resumes_at(shared)
