"""Guessing the next tokens from where the text has been before, so that one pass can confirm several."""

import sys
from collections.abc import Sequence

MATCH_LENGTHS = (2, 4, 8, 16)
DRAFT_LENGTHS = (1, 2, 3, 5, 7, 11, 15, 23)
ALLOWANCE = 0.02
"""The share of a reply's time that drafts may lose."""


class PassCosts:
    """How long this model takes on this machine to check drafts, as measured."""

    def __init__(self) -> None:
        self._extra: dict[int, float] = {}

    def extra(self, drafted: int) -> float:
        """What a draft adds to a pass, in plain passes. An untried length is judged by the nearest tried one."""
        if not self._extra:
            return 0.15 * drafted
        nearest = min(self._extra, key=lambda length: abs(length - drafted))
        return self._extra[nearest] * drafted / nearest

    def record(self, drafted: int, extra: float) -> None:
        known = self.extra(drafted)
        # One slow pass, as when a kernel is compiled, must not rule a length out for good.
        extra = min(max(extra, 0.01), 2 * known + 0.2)
        self._extra[drafted] = known + (extra - known) * (0.25 if drafted in self._extra else 0.75)


class Drafter:
    """Drafts for one reply. It keeps an account of the time won and lost, and stakes only what is in it."""

    def __init__(self, prompt: Sequence[int], costs: PassCosts) -> None:
        self._tokens, self._costs = list(prompt), costs
        self._text = "".join(map(_letter, prompt))  # so that `rfind` can do the searching
        # Hits and tries of drafted tokens, by the length of the match that they continued.
        self._record = {2: [1.0, 4.0], 4: [2.0, 4.0], 8: [3.0, 4.0], 16: [3.6, 4.0]}
        self._plain_seconds = self._credit = 0.0
        self._matched = 0

    def add(self, token: int) -> None:
        self._tokens.append(token)
        self._text += _letter(token)

    def propose(self, most: int) -> list[int]:
        """The draft with the best expected rate, if any beats a plain pass."""
        if not self._plain_seconds or not (source := self._continuation()):
            return []
        best, best_rate, expected, chance = 0, 1.05, 1.0, 1.0
        for length in range(1, min(most, len(self._tokens) - source, DRAFT_LENGTHS[-1]) + 1):
            hits, tries = self._record_after(self._matched + length - 1)
            chance *= hits / tries
            expected += chance
            if length in DRAFT_LENGTHS:
                extra = self._costs.extra(length)
                if extra * self._plain_seconds <= self._credit and expected / (1 + extra) > best_rate:
                    best, best_rate = length, expected / (1 + extra)
        return self._tokens[source : source + best]

    def earn(self, seconds: float) -> None:
        """Time was spent on something other than a draft."""
        self._credit += ALLOWANCE * seconds

    def settle(self, drafted: int, accepted: int, seconds: float) -> None:
        """Account for a pass that this reply had to itself."""
        plain = self._plain_seconds
        if not drafted:
            self._plain_seconds = min(seconds, plain + (seconds - plain) / 8) if plain else seconds
            self.earn(seconds)
            return
        self._credit += (1 + accepted) * plain * (1 + ALLOWANCE) - seconds
        self._costs.record(drafted, seconds / plain - 1)
        for offset in range(min(accepted + 1, drafted)):
            record = self._record_after(self._matched + offset)
            record[:] = 0.98 * record[0] + (offset < accepted), 0.98 * record[1] + 1

    def _continuation(self) -> int:
        """Where the text went on after the latest earlier place at which it ended as it does now, or 0."""
        text, source = self._text, 0
        for length in MATCH_LENGTHS:
            if (found := text.rfind(text[-length:], 0, source or len(text) - 1)) < 0:
                break
            source, self._matched = found + length, length
        return source

    def _record_after(self, matched: int) -> list[float]:
        return self._record[max(length for length in MATCH_LENGTHS if length <= matched)]


def _letter(token: int) -> str:
    return chr(token % sys.maxunicode)
