"""Tokenizes a prompt a turn at a time, so that a turn is tokenized once and an oversized prompt hardly at all."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise

from mlx_run.errors import ContextOverflowError

_REMEMBERED_CHARACTERS = 4_000_000
_SLICE = 16_384
_TOKENS_LOST_TO_A_CUT = 16


class Stretches:
    """Safe to share between threads."""

    def __init__(self, encode: Callable[[str], list[int]], boundaries: Collection[str]) -> None:
        """`boundaries` are tokens that take nothing before them along, so a cut there changes no id."""
        self._encode = encode
        self._boundary = re.compile("|".join(map(re.escape, boundaries)) or "(?!)")
        self._known: dict[str, list[int]] = {}
        self._characters = 0

    def ids(self, text: str, limit: int | None) -> list[int]:
        """Past `limit` tokens it may give up, with ContextOverflowError; a result may also be over the limit."""
        ids: list[int] = []
        for start, end in pairwise([0, *self._cuts(text), len(text)]):
            stretch = text[start:end]
            if (known := self._known.get(stretch)) is None:
                if limit is not None:
                    self.check(stretch, len(ids), limit)
                known = self._remembered(stretch)
            ids += known
        return ids

    def _cuts(self, text: str) -> Iterator[int]:
        return (found.start() for found in self._boundary.finditer(text))

    def _remembered(self, stretch: str) -> list[int]:
        ids = self._encode(stretch)
        if self._characters + len(stretch) > _REMEMBERED_CHARACTERS:
            self._known, self._characters = {}, 0
        self._known[stretch] = ids
        self._characters += len(stretch)
        return ids

    def check(self, stretch: str, count: int, limit: int) -> None:
        """The tokenizer's memory grows with the text, so a long one that may not fit is first counted in slices."""
        if len(stretch) > _SLICE and count + len(stretch.encode()) > limit:
            for start in range(0, len(stretch), _SLICE):
                count += len(self._encode(stretch[start : start + _SLICE])) - _TOKENS_LOST_TO_A_CUT
                if count > limit + _SLICE:
                    break
        if count > limit + _SLICE:  # one that is only just too long gets its exact count
            message = f"The prompt has more than {count} tokens, but the context holds {limit}; shorten it."
            raise ContextOverflowError(message, count, limit)
