"""Lets a parser of streamed text be written as if the text were whole.

Each method is a generator that yields while it cannot yet tell, so no result depends on where the text was cut.
"""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from mlx_run.app.text.dialects.dialect import GAP, Marks

_LONGEST_GAP = 128
_SPACE = re.compile(r"\s*")

Result = TypeVar("Result")
Waiting = Generator[None, None, Result]
Write = Callable[[str], object]


class MalformedError(Exception):
    """What began as a call is none."""


class Cursor:
    """An offset counts from the first character that has not been taken."""

    def __init__(self) -> None:
        self.ended = False
        self.is_whole = False
        """Whether the text ended because its writer had finished, and not at a limit."""
        self.taken: list[str] = []
        """What was taken since the list was last cleared."""
        self._text, self._at = "", 0

    def push(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self.taken.append(text)
        return text

    def character(self, offset: int = 0) -> Waiting[str]:
        """Empty at the end."""
        while self._at + offset >= len(self._text) and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + 1]

    def has(self, word: str, offset: int = 0) -> Waiting[bool]:
        while (ahead := self._text[self._at + offset : self._at + offset + len(word)]) != word:
            if self.ended or not word.startswith(ahead):
                return False
            yield
        return True

    def past(self, run: re.Pattern[str] = _SPACE, offset: int = 0) -> Waiting[int]:
        """The offset after a run of some class of characters, which may be empty."""
        while True:
            found = run.match(self._text, self._at + offset)
            offset = max(offset, found.end() - self._at) if found else offset
            if self._at + offset < len(self._text) or self.ended:
                return offset
            yield

    def find(self, marks: Marks, offset: int = 0) -> Waiting[int | None]:
        """The offset after `marks`, if they come next but for whitespace."""
        reach = 1
        for mark in marks:
            if mark == GAP:
                reach = _LONGEST_GAP
                continue
            start = yield from self.past(offset=offset)
            for offset in range(start, start + reach):
                if (yield from self.has(mark, offset)):
                    break
            else:
                return None
            offset, reach = offset + len(mark), 1
        return offset

    def find_any(self, options: Iterable[Marks], offset: int = 0) -> Waiting[int | None]:
        for marks in options:
            if (end := (yield from self.find(marks, offset))) is not None:
                return end
        return None

    def accept(self, *marks: str) -> Waiting[bool]:
        """Takes `marks` if they come next."""
        end = yield from self.find(marks)
        self.take(end or 0)
        return end is not None

    def expect(self, *marks: str) -> Waiting[None]:
        if not (yield from self.accept(*marks)):
            raise MalformedError

    def finishes(self, offset: int = 0) -> Waiting[bool]:
        """Whether the writer had no more to say."""
        offset = yield from self.past(offset=offset)
        return not (yield from self.character(offset)) and self.is_whole

    def copy(self, run: re.Pattern[str], write: Write) -> Waiting[None]:
        """Takes a run of some class of characters, and passes it on as it comes."""
        while True:
            found = run.match(self._text, self._at)
            if found and found.end() > self._at:
                write(self.take(found.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return
            yield


def run_without(characters: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(''.join(sorted(set(characters))))}]*")
