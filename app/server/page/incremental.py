"""Renders Markdown as it arrives, at a total cost that is linear in its length."""

import re
from typing import NamedTuple, TypedDict

from markdown_it.token import Token

from mlx_run.app.server.page.markdown import parse, to_html

# A long open block is rendered again only once it ends or has grown by this share, so each character is read a
# bounded number of times.
_GROWTH = 1 / 16
_SHORT_BLOCK = 300
# So much of a line shows what kind of block it starts, or that it ends one.
_TELLING_LENGTH = 24
_LINE_END = re.compile(r"\r\n?|\n")
_BLANK_LINE = re.compile(r"\n[ \r]*\n")
_END_OF_ITEM = re.compile(r"\n(\d{1,9}[.)]|[-*+]) |\n\r?\n\S")


class Update(TypedDict, total=False):
    settled: str
    """HTML that will not change, to follow what has settled before."""
    open: str
    """HTML that replaces the blocks after the settled ones."""
    plain: str
    """Text to show at the end of the open block until that is rendered again."""


class _Start(NamedTuple):
    """Of a top-level block, or of a later item in a top-level list."""

    token: int
    block_token: int
    offset: int
    is_sure: bool


class IncrementalMarkdown:
    """A list settles item by item, and a reference link is known only within its own block, so the page swaps the
    updates for one rendering of the whole text when that is complete."""

    def __init__(self) -> None:
        self._source = ""  # What has not settled.
        self._render_at = 0.0  # The length of source at which rendering is due.
        self._ending = _BLANK_LINE
        self._next_number: int | None = None  # Of the item at which a numbered list was cut.

    def feed(self, text: str) -> Update:
        recent = max(len(self._source) - _TELLING_LENGTH, 0)
        self._source += text
        is_due = len(self._source) >= self._render_at or self._ending.search(self._source, recent)
        if len(self._source) <= _SHORT_BLOCK or (is_due and not text.isspace()):
            return self._render()
        return {"plain": text}

    def _render(self) -> Update:
        tokens = parse(self._source)
        starts = self._starts(tokens)
        if not starts:
            self._render_at = len(self._source) * (1 + _GROWTH)
            return {"settled": "", "open": ""}
        if self._next_number is not None and tokens[0].type == "ordered_list_open":
            tokens[0].attrs["start"] = self._next_number

        last = starts[-1]
        self._ending = _ending_of(tokens[last.block_token])
        length = len(self._source) - last.offset
        may_wait = length > _SHORT_BLOCK and not self._ending.search(self._source, last.offset)

        settled, unsettled = self._cut(tokens, next((start for start in reversed(starts) if start.is_sure), starts[0]))
        self._render_at = len(self._source) + length * _GROWTH if may_wait else 0
        return {"settled": to_html(settled), "open": to_html(unsettled)}

    def _starts(self, tokens: list[Token]) -> list[_Start]:
        line_starts = [0, *(match.end() for match in _LINE_END.finditer(self._source))]
        starts, block = [], 0
        for index, token in enumerate(tokens):
            is_later_item = token.level == 1 and token.type == "list_item_open" and index > block + 1
            if token.map and (token.level == 0 or is_later_item):
                block = block if is_later_item else index
                offset = line_starts[token.map[0]]
                is_sure = offset < line_starts[-1] or len(self._source) - offset >= _TELLING_LENGTH
                starts.append(_Start(index, block, offset, is_sure))
        return starts

    def _cut(self, tokens: list[Token], start: _Start) -> tuple[list[Token], list[Token]]:
        """Forgets the source before `start`. A list that is cut becomes two."""
        before, after = tokens[: start.token], tokens[start.token :]
        if not before:
            return before, after
        self._source, self._next_number = self._source[start.offset :], None
        if start.token == start.block_token:
            return before, after
        whole = tokens[start.block_token]
        opening = whole.copy(attrs={})
        if whole.type == "ordered_list_open":
            items = sum(token.level == 1 and token.nesting == 1 for token in before[start.block_token :])
            self._next_number = opening.attrs["start"] = int(whole.attrs.get("start", 1)) + items
        closing = Token(whole.type.replace("open", "close"), whole.tag, -1, block=True)
        return [*before, closing], [opening, *after]


def _ending_of(block: Token) -> re.Pattern[str]:
    if block.type == "fence":
        return re.compile(rf"\n {{0,3}}{block.markup}+[ \r]*$", re.MULTILINE)
    if block.type == "code_block":
        return re.compile(r"\n\S")
    return _END_OF_ITEM if block.tag in ("ol", "ul") else _BLANK_LINE
