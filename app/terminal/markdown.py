"""Markdown to terminal rows, as it arrives. Each line is settled when it ends; only a table waits for its last."""

import re
from copy import copy
from dataclasses import dataclass, replace

from rich.console import Console
from rich.text import Text

from mlx_run.app.console.output import printable
from mlx_run.app.markdown.blocks import Line
from mlx_run.app.terminal.highlighting import Highlighter
from mlx_run.app.terminal.inline import styled
from mlx_run.app.terminal.tables import is_delimiter, table_rows

LONGEST_PART = 800
"""A longer line is settled in parts or, if it is code, left uncoloured. That bounds the work for one frame."""
_PREVIEWED_TABLE_LINES = 8
_RULE_WIDTH = 40

_HEADING = re.compile(r"(#{1,6}) +")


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
        self._last = Line()
        self._highlighter = Highlighter("")
        self._table: list[str] = []
        self._started = self._gap = False

    def feed(self, text: str) -> list[Text]:
        """The rows that this text settles."""
        for line in re.findall(r"[^\n]*\n|[^\n]+", printable(text)):
            self._pending += line.removesuffix("\n")
            while len(self._pending) > LONGEST_PART and not self._last.fence:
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
        elif ends_line and not self._last.fence and self._joins_table(source):
            return
        else:
            self._end_table()
            line = self._read(source)
        if line:
            self._show(line, ends_line=ends_line)

    def _read(self, source: str) -> _Line | None:
        line = self._last = self._last.next(source)
        bullet = line.marker and ("• " if line.marker in "-*+" else f"{line.marker} ")
        margins = ["│ " * line.quote_depth + line.indent + lead for lead in (bullet, " " * len(bullet))]
        match line.kind:
            case "blank":
                self._gap = self._started
                return None
            case "opening":
                self._highlighter = Highlighter(line.text.partition(" ")[0])
                return _Line(self._rule(f"{bullet}{line.text}".strip()))
            case "rule" | "closing":
                return _Line(self._rule())
            case "code" if len(line.text) < LONGEST_PART and self._console.color_system:
                text, self._highlighter = self._highlighter.highlight(line.text)
                return _Line(text, literal=True)
            case "code" | "indented":
                return _Line(Text(line.text), literal=True)
        if heading := _HEADING.match(line.text):
            style = "bold underline" if len(heading[1]) == 1 else "bold"
            return _Line(styled(line.text[heading.end() :]), margins[0], margins[1], style)
        return _Line(styled(line.text), margins[0], margins[1])

    def _rule(self, label: str = "") -> Text:
        return Text.assemble(((label and f"── {label} ").ljust(min(self._console.width, _RULE_WIDTH), "─"), "dim"))

    def _joins_table(self, source: str) -> bool:
        """A line with a bar is held back until the next shows whether it heads a table."""
        if len(self._table) == 1 and not is_delimiter(source):
            self._end_table()
        if "|" not in source or self._last.next(source).fence:
            return False
        self._table.append(source)
        return True

    def _end_table(self) -> None:
        lines, self._table = self._table, []
        if len(lines) > 1:
            self._emit(table_rows(lines, self._console))
        elif lines and (line := self._read(lines[0])):
            self._show(line, ends_line=True)

    def _show(self, line: _Line, *, ends_line: bool) -> None:
        self._unfinished = None
        if line.literal and ends_line:
            self._emit([line.text])
            return
        room = max(self._console.width // 2, 1)
        margins = line.first_margin[-room:], line.margin[-room:]
        rows = fitted(line.text.copy(), self._console, max(self._console.width - len(margins[1]), 1))
        if not ends_line:
            last = rows.pop()
            self._unfinished = replace(line, text=last, first_margin=margins[bool(rows)])
        for at, row in enumerate(rows):
            row.rstrip()
            row.stylize(line.style)
            rows[at] = Text(margins[at > 0]) + row if margins[0] else row
        self._emit(rows)

    def _emit(self, rows: list[Text]) -> None:
        """Blank lines count only between others, and a run of them as one."""
        if rows:
            self._rows += [Text()] * self._gap + rows
            self._started, self._gap = True, False


def fitted(row: Text, console: Console, width: int) -> list[Text]:
    fits = row.cell_len <= width and "\t" not in row.plain
    return [row] if fits else list(row.wrap(console, width, overflow="fold"))


def _cut(line: str) -> int:
    """Where markup is least likely to be open: after a sentence, else after a word."""
    for ending in (". ", " "):
        if (at := line.rfind(ending, LONGEST_PART // 2, LONGEST_PART)) >= 0:
            return at + len(ending) - 1
    return LONGEST_PART
