"""What drafts cost and how often they hold, as measured. Time is counted in plain passes."""

from collections import deque
from collections.abc import Iterable
from itertools import accumulate
from statistics import median, median_low

from mlx_run.app.engine.drafting.source import MAX_DRAFTED, Kind

LENGTHS = (1, 2, 3, 4, 5, 6, 7, 11, 15, MAX_DRAFTED)
"""The numbers of guesses that a pass may check."""
ALLOWANCE = 0.0075
"""The share of the time that a source may lose."""
FIRST_CREDIT, MOST_CREDIT = 2.0, 8.0
PLAIN_EVERY = 48
FORGET_EVERY = 256
_PRIOR_TRIES = 2
_DOUBTS = 2


class Measure:
    """A median that starts from a hope. The first two passes of a size compile kernels and record graphs."""

    def __init__(self, hope: float, most: float) -> None:
        """A sample over `most` is not believed until it has come several times in a row."""
        self.value, self.samples, self._most, self._doubted = hope, deque([hope, hope], maxlen=9), most, 0

    def add(self, sample: float) -> None:
        self._doubted = self._doubted + 1 if sample > self._most else 0
        if not 0 < self._doubted <= _DOUBTS:
            self.samples.append(sample)
            self.value = median(self.samples)


class PassCosts:
    """How long this model takes on this machine to check guesses."""

    def __init__(self, replies: int) -> None:
        self.extra: list[float] = [0.1 * length / replies**0.5 for length in range(MAX_DRAFTED + 1)]
        """What so many guesses add to a pass."""
        self._replies, self._longest_known = replies, 0
        self._measures: dict[int, Measure] = {}
        self._plain: deque[float] = deque(maxlen=3)
        self._plain_in, self._passes = 2, 0  # the first pass may compile kernels

    @property
    def plain_seconds(self) -> float:
        return median_low(self._plain)

    @property
    def needs_plain_pass(self) -> bool:
        return self._plain_in > 0

    def longest(self, credit: float) -> int:
        """A length whose cost is not known is tried only from winnings, and not far past those that are."""
        known = self._longest_known
        return min(max(self._replies, known * (known + 2) if credit > 2 * FIRST_CREDIT else known), MAX_DRAFTED)

    def restart(self) -> None:
        """Other replies are running, at other lengths."""
        self._plain.clear()
        self._plain_in = 1 if self._measures else 2

    def record_plain(self, seconds: float) -> None:
        self._plain.append(seconds)
        self._plain_in = 1 if self._plain_in > 1 else 1 - PLAIN_EVERY
        self._count_pass()

    def record(self, length: int, extra: float) -> None:
        self._plain_in += 1
        if length:
            (measure := self._measures.setdefault(length, Measure(self.extra[length], length + 1))).add(
                max(extra, 0.01)
            )
            if len(measure.samples) > 3:
                self._longest_known = max(self._longest_known, length)
            self._tabulate()
        self._count_pass()

    def _count_pass(self) -> None:
        """A length that was measured at a bad moment must not be ruled out for good."""
        self._passes += 1
        if self._measures and self._passes % FORGET_EVERY == 0:
            for measure in self._measures.values():
                measure.value *= 0.8
            self._tabulate()

    def _tabulate(self) -> None:
        """An untried length is judged hopefully by the nearest tried one, and none costs more than a longer one."""
        nearest = (min(self._measures, key=lambda tried: abs(tried - each)) for each in range(MAX_DRAFTED + 1))
        judged = [
            self._measures[near].value * min(each / near, (each / near) ** 0.5) for each, near in enumerate(nearest)
        ]
        self.extra = list(accumulate(reversed(judged), min))[::-1]


class Account:
    """One source's. It stakes only what it has won, or has been allowed."""

    def __init__(self, cost: float) -> None:
        self._cost, self.credit = Measure(cost, 1), FIRST_CREDIT
        self._tokens, self._time = 1.2, 1.0
        self._records: dict[Kind, list[float]] = {}

    @property
    def cost(self) -> float:
        """Of one guess."""
        return self._cost.value

    @property
    def rate(self) -> float:
        """Of its recent passes, against plain ones."""
        return self._tokens / self._time

    def chance(self, kind: Kind) -> float:
        hits, tries = self._records.get(kind, (0.0, 0.0))
        return (hits + _PRIOR_TRIES * kind.chance) / (tries + _PRIOR_TRIES)

    def never_misses(self, kind: Kind) -> bool:
        hits, tries = self._records.get(kind, (0.0, 0.0))
        return hits >= 0.95 * tries

    def reaches(self, kinds: Iterable[Kind]) -> list[float]:
        """For each guess, the chance that it and all before it hold."""
        return list(accumulate(map(self.chance, kinds), float.__mul__))

    def learn(self, kind: Kind, held: bool) -> None:
        hits, tries = self._records.get(kind, (0.0, 0.0))
        self._records[kind] = [0.98 * hits + held, 0.98 * tries + 1]

    def earn(self, time: float) -> None:
        """Time has passed. What was learnt fades, so that a source that has failed is tried again."""
        self.credit = min(self.credit + ALLOWANCE * time, MOST_CREDIT)
        self._cost.value *= 0.998
        for record in self._records.values():
            record[:] = 0.995 * record[0], 0.995 * record[1]

    def record(self, guess_cost: float) -> None:
        self._cost.add(guess_cost)

    def settle(self, tokens: float, time: float) -> None:
        """For a pass that gave each reply so many tokens on average."""
        self.credit += tokens - time
        self._tokens += (tokens - self._tokens) / 16
        self._time += (time - self._time) / 16
