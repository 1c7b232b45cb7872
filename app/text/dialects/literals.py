"""Rewrites a value as JSON while it arrives, from JSON with its usual slips, Python's literals or Gemma's notation."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from mlx_run.app.exchange.messages import MAX_DEPTH
from mlx_run.app.text.dialects.cursor import Cursor, MalformedError, Waiting, Write, run_without

_WORD = re.compile(r"[\w+.-]*")
_BARE_KEY = re.compile(r"[^:=,{}()\[\]<\n]*")
_PLAIN = {quote: run_without(quote + "\\") for quote in ('"""', "'''", '"', "'")}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("bfnrt\\/\"'", "\b\f\n\r\t\\/\"'", strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Literals:
    def __init__(self, cursor: Cursor, write: Write, quote: str = "") -> None:
        """`quote` is a marker round strings that have no escapes."""
        self._cursor, self._write = cursor, write
        self._raw_quote = quote if len(quote) > 1 else ""

    def value(self, depth: int = 0, *, is_keyword: bool = False) -> Waiting[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise MalformedError
        if (yield from cursor.accept("{")):
            yield from self.members(":", "}", depth)
        elif (yield from cursor.accept("[")):
            yield from self._items("]", depth)
        elif (yield from cursor.accept("(")):
            yield from self._items(")", depth)
        elif quote := (yield from self._opening_quote()):
            self._write('"')
            yield from self._string(quote, lambda text: self._write(quoted(text)[1:-1]), is_keyword)
            self._write('"')
        else:
            self._write(_scalar(cursor.take((yield from cursor.past(_WORD)))))

    def members(self, assignment: str, closing: str, depth: int = 0) -> Waiting[None]:
        """From after the opening bracket."""
        self._write("{")
        separator = ""
        while not (yield from self._closes(closing, bool(separator))):
            self._write(f"{separator}{quoted((yield from self.key()))}: ")
            yield from self._cursor.expect(assignment)
            yield from self.value(depth + 1, is_keyword=assignment == "=")
            separator = ", "
        self._write("}")

    def key(self) -> Waiting[str]:
        parts: list[str] = []
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, parts.append, is_keyword=False)
            return "".join(parts)
        return self._cursor.take((yield from self._cursor.past(_BARE_KEY))).strip()

    def _items(self, closing: str, depth: int) -> Waiting[None]:
        self._write("[")
        separator = ""
        while not (yield from self._closes(closing, bool(separator))):
            self._write(separator)
            yield from self.value(depth + 1)
            separator = ", "
        self._write("]")

    def _closes(self, closing: str, is_after_item: bool) -> Waiting[bool]:
        if is_after_item and not (yield from self._cursor.accept(",")):
            yield from self._cursor.expect(closing)
            return True
        return (yield from self._cursor.accept(closing))

    def _opening_quote(self) -> Waiting[str]:
        self._cursor.take((yield from self._cursor.past()))
        for quote in filter(None, (self._raw_quote, *_PLAIN)):
            if (yield from self._cursor.accept(quote)):
                return quote
        return ""

    def _string(self, quote: str, write: Write, is_keyword: bool) -> Waiting[None]:
        cursor, plain = self._cursor, _PLAIN.get(quote) or run_without(quote[0])
        while True:
            yield from cursor.copy(plain, write)
            if (yield from cursor.has(quote)) and (quote != "'" or (yield from self._ends_string(is_keyword))):
                cursor.take(len(quote))
                return
            if not (character := cursor.take(1)):
                raise MalformedError
            write((yield from self._escape()) if character == "\\" else character)

    def _ends_string(self, is_keyword: bool) -> Waiting[bool]:
        """Templates and models leave apostrophes unescaped, so what follows one decides."""
        cursor = self._cursor
        offset = yield from cursor.past(offset=1)
        follower = yield from cursor.character(offset)
        if not is_keyword or follower not in (",", ")"):
            return not is_keyword and follower in ",:)]}"
        offset = yield from cursor.past(offset=offset + 1)
        if follower == ")":
            return (yield from cursor.character(offset)) in ",]<"
        offset = yield from cursor.past(offset=(yield from cursor.past(_WORD, offset)))
        return (yield from cursor.character(offset)) in ("=", ")")

    def _escape(self) -> Waiting[str]:
        """From after the backslash. One that begins no escape, as in a regular expression, stays."""
        cursor = self._cursor
        if (letter := (yield from cursor.character())) in _ESCAPES:
            return _ESCAPES[cursor.take(1)]
        for offset in range(1, 1 + _HEX_DIGITS.get(letter, 0)):
            if not re.fullmatch("[0-9a-fA-F]", (yield from cursor.character(offset))):
                return "\\"
        if letter not in _HEX_DIGITS:
            return "\\"
        code = int(cursor.take(1 + _HEX_DIGITS[letter])[1:], 16)
        if 0xD800 <= code < 0xDC00 and (yield from cursor.has("\\u")):
            yield from cursor.character(5)
            if not re.fullmatch(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", low := cursor.take(6)):
                raise MalformedError
            code = 0x10000 + (code - 0xD800 << 10) + int(low[2:], 16) - 0xDC00
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:  # no client could be sent it
            raise MalformedError
        return chr(code)


def _scalar(word: str) -> str:
    word = _CONSTANTS.get(word, word)
    try:
        value = json.loads(word)
    except ValueError:
        raise MalformedError from None
    if isinstance(value, float) and not math.isfinite(value):
        raise MalformedError
    return word


def read_whole(text: str, read: Callable[[Cursor], Waiting[Any]]) -> tuple[Any, int]:
    """What a reader returns for a text that is all there, and how many characters it took."""
    cursor = Cursor()
    cursor.push(text)
    cursor.ended = cursor.is_whole = True
    try:
        next(read(cursor))
    except StopIteration as end:
        return end.value, sum(map(len, cursor.taken))
    raise AssertionError("A reader waited after the end.")


def leading_literal(text: str, quote: str = "") -> tuple[Any, int]:
    """The value at the start of `text` and its length, which is 0 if there is none."""
    parts: list[str] = []
    try:
        _, length = read_whole(text, lambda cursor: Literals(cursor, parts.append, quote).value())
    except MalformedError:
        return None, 0
    return json.loads("".join(parts)), length
