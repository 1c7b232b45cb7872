"""Renders Markdown as it arrives, at a total cost that is linear in its length."""

from typing import TypedDict

from markdown_it.token import Token

from mlx_run.app.markdown.blocks import Line
from mlx_run.app.server.page.markdown import parse, to_html

# A long open block is rendered again only once it ends or has grown by this share, so each character is read a
# bounded number of times.
_GROWTH = 1 / 16
_SHORT_BLOCK = 300
# So much of a line shows whether it starts a block.
_TELLING_LENGTH = 24


class Update(TypedDict, total=False):
    settled: str
    """HTML that will not change, to follow what has settled before."""
    open: str
    """HTML that replaces the blocks after the settled ones."""
    plain: str
    """Text to show at the end of the open block until that is rendered again."""


class IncrementalMarkdown:
    """A list settles item by item, and a reference link is known only within its own block, so the page swaps the
    updates for one rendering of the whole text when that is complete."""

    def __init__(self) -> None:
        self._source = ""  # What has not settled.
        self._render_at = 0.0  # The length of source at which rendering is due.
        self._line_start = 0  # Of the last line, which has not ended.
        self._last = Line()
        self._next_number: int | None = None  # Of the item at which a numbered list was cut.

    def feed(self, text: str) -> Update:
        self._source += text
        cut, has_ended = 0, False
        while (end := self._source.find("\n", self._line_start)) >= 0:
            self._last = self._last.next(self._source[self._line_start : end].removesuffix("\r"))
            cut = self._line_start if self._last.starts_block else cut
            has_ended = has_ended or self._last.kind == "closing"
            self._line_start = end + 1
        begun = self._source[self._line_start : self._line_start + _TELLING_LENGTH]
        if self._line_start and ((line := self._last.next(begun)).starts_block or line.kind == "closing"):
            cut, has_ended = self._line_start if line.starts_block and len(begun) == _TELLING_LENGTH else cut, True
        if not (cut or has_ended) and _SHORT_BLOCK < len(self._source) < self._render_at:
            return {"plain": text}
        settled, self._source, self._line_start = self._source[:cut], self._source[cut:], self._line_start - cut
        self._render_at = len(self._source) * (1 + _GROWTH)
        return {"settled": self._settle(settled) if cut else "", "open": to_html(self._parse(self._source))}

    def _parse(self, source: str) -> list[Token]:
        tokens = parse(source)
        if self._next_number is not None and tokens and tokens[0].type == "ordered_list_open":
            tokens[0].attrs["start"] = self._next_number
        return tokens

    def _settle(self, source: str) -> str:
        tokens, self._next_number = self._parse(source), None
        for token in tokens:
            if token.level == 0 and token.nesting >= 0:
                self._next_number = int(token.attrs.get("start", 1)) if token.tag == "ol" else None
            elif token.level == 1 and token.nesting == 1 and self._next_number is not None:
                self._next_number += 1
        return to_html(tokens)
