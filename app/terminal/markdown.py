"""Markdown to terminal rows, as it arrives.

A parser of whole documents would read the reply again for every token, and could restyle rows that have scrolled out
of reach. Here each line is settled when it ends; only a table waits for its last line.
"""

import re
from copy import copy
from dataclasses import dataclass, replace

from rich.console import Console
from rich.text import Text

from mlx_run.app.console.output import printable
from mlx_run.app.terminal.highlighting import Highlighter
from mlx_run.app.terminal.inline import styled
from mlx_run.app.terminal.tables import is_delimiter, table_rows

LONGEST_PART = 800
"""A longer line is settled in parts or, if it is code, left uncoloured. That bounds the work for one frame."""
_PREVIEWED_TABLE_LINES = 8
_RULE_WIDTH = 40

_QUOTE = re.compile(r"(?: *> ?)*")
_MARKER = re.compile(r"( *)(?:([-*+]|\d{1,9}[.)]) +)?")
_FENCE = re.compile(r"(`{3,}(?!.*`)|~{3,}) *(.*)")
_HEADING = re.compile(r"(#{1,6}) +")
_RULE = re.compile(r" *([-*_=])(?: *\1){2,} *")


@dataclass(frozen=True)
class _Fence:
    mark: str
    margin: re.Pattern[str]
    """The quote marks and indent of the opening line, which are no part of the code."""
    highlighter: Highlighter


@dataclass(frozen=True)
class _Line:
    text: Text
    first_margin: str = ""
    margin: str = ""
    style: str = ""
    literal: bool = False


class MarkdownStream:
    """A row fits the width, but for code: the terminal wraps that itself, so that it can be copied whole."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._rows: list[Text] = []
        self._pending = ""
        self._unfinished: _Line | None = None
        """The last row so far of a line that is being settled in parts."""
        self._fence: _Fence | None = None
        self._table: list[str] = []
        self._in_list = self._started = self._gap = False

    def feed(self, text: str) -> list[Text]:
        """The rows that this text settles."""
        for line in re.findall(r"[^\n]*\n|[^\n]+", printable(text)):
            self._pending += line.removesuffix("\n")
            while len(self._pending) > LONGEST_PART and not self._fence:
                self._settle(_cut(self._pending), ends_line=False)
            if line.endswith("\n"):
                self._settle(len(self._pending), ends_line=True)
        rows, self._rows = self._rows, []
        return rows

    def finish(self) -> list[Text]:
        """The remaining rows."""
        if self._pending:
            self._settle(len(self._pending), ends_line=True)
        self._end_table()
        return self.feed("")

    def preview(self) -> list[Text]:
        """How the unsettled text looks so far."""
        ending = copy(self)
        ending._rows = []
        ending._pending = self._pending[max(len(self._pending) // LONGEST_PART - 1, 0) * LONGEST_PART :]
        ending._table = self._table[:2] + self._table[max(2, len(self._table) - _PREVIEWED_TABLE_LINES) :]
        return ending.finish()

    def _settle(self, length: int, *, ends_line: bool) -> None:
        source, self._pending = self._pending[:length], self._pending[length:]
        line: _Line | None
        if line := self._unfinished:
            line = replace(line, text=line.text + (Text(source) if line.literal else styled(source)))
        elif self._fence:
            line = self._code(source, self._fence)
        elif ends_line and self._joins_table(source):
            return
        else:
            self._end_table()
            line = self._prose(source)
        if line:
            self._show(line, ends_line=ends_line)

    def _code(self, source: str, fence: _Fence) -> _Line:
        code = fence.margin.sub("", source, count=1)
        if re.fullmatch(f" {{0,3}}{fence.mark}+ *", code):
            self._fence = None
            return _Line(self._rule())
        if len(code) >= LONGEST_PART:
            return _Line(Text(code), literal=True)
        text, highlighter = fence.highlighter.highlight(code)
        self._fence = replace(fence, highlighter=highlighter)
        return _Line(text, literal=True)

    def _prose(self, source: str) -> _Line | None:
        if not source.strip():
            self._gap = self._started
            return None
        source = source.expandtabs(4)
        quote = _prefix(_QUOTE, source)[0]
        depth, source = quote.count(">"), source[len(quote) :]
        if _RULE.fullmatch(source):
            return _Line(self._rule())
        start = _prefix(_MARKER, source)
        indent, marker, body = start[1], start[2] or "", source[start.end() :]
        self._in_list = bool(marker or (self._in_list and indent))
        bullet = marker and ("• " if marker in "-*+" else f"{marker} ")
        first_margin, margin = ("│ " * depth + indent + lead for lead in (bullet, " " * len(bullet)))
        if opening := _FENCE.fullmatch(body):
            language = opening[2].partition(" ")[0]
            code_margin = re.compile(f"^(?: *> ?){{0,{depth}}} {{0,{start.end()}}}")
            self._fence = _Fence(opening[1], code_margin, Highlighter(language))
            return _Line(self._rule(f"{bullet}{opening[2]}".strip()))
        if len(indent) >= 4 and not self._in_list:
            return _Line(Text(source), literal=True)
        if heading := _HEADING.match(body):
            style = "bold underline" if len(heading[1]) == 1 else "bold"
            return _Line(styled(body[heading.end() :]), first_margin, margin, style)
        return _Line(styled(body), first_margin, margin)

    def _rule(self, label: str = "") -> Text:
        return Text.assemble(((label and f"── {label} ").ljust(min(self._console.width, _RULE_WIDTH), "─"), "dim"))

    def _joins_table(self, source: str) -> bool:
        """A line with a bar is held back until the next shows whether it heads a table."""
        if len(self._table) == 1 and not is_delimiter(source):
            self._end_table()
        if "|" not in source or _FENCE.search(source):
            return False
        self._table.append(source)
        return True

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        if len(lines) > 1:
            self._emit(table_rows(lines, self._console))
        elif lines and (line := self._prose(lines[0])):
            self._show(line, ends_line=True)

    def _show(self, line: _Line, *, ends_line: bool) -> None:
        self._unfinished = None
        if line.literal and ends_line:
            self._emit([line.text])
            return
        room = max(self._console.width // 2, 1)
        margins = line.first_margin[-room:], line.margin[-room:]
        rows = list(line.text.wrap(self._console, max(self._console.width - len(margins[1]), 1), overflow="fold"))
        if not ends_line:
            last = rows.pop()
            self._unfinished = replace(line, text=last, first_margin=margins[bool(rows)])
        for at, row in enumerate(rows):
            row.rstrip()
            row.stylize(line.style)
            rows[at] = Text(margins[at > 0]) + row
        self._emit(rows)

    def _emit(self, rows: list[Text]) -> None:
        """Blank lines count only between others, and a run of them as one."""
        if rows:
            self._rows += [Text()] * self._gap + rows
            self._started, self._gap = True, False


def _prefix(pattern: re.Pattern[str], source: str) -> re.Match[str]:
    match = pattern.match(source)
    assert match, "the pattern also matches nothing"
    return match


def _cut(line: str) -> int:
    """Where markup is least likely to be open: after a sentence, else after a word."""
    for ending in (". ", " "):
        if (at := line.rfind(ending, LONGEST_PART // 2, LONGEST_PART)) >= 0:
            return at + len(ending) - 1
    return LONGEST_PART
