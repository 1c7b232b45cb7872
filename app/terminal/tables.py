"""Markdown tables."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from mlx_run.app.terminal.inline import styled

_NARROWEST_COLUMN = 7


def is_delimiter(line: str) -> bool:
    """Whether this is the line under a table's header."""
    return "|" in line and all(re.fullmatch(":?-+:?", cell) for cell in _cells(line))


def table_rows(lines: Sequence[str], console: Console) -> list[Text]:
    header, delimiter, *body = lines
    marks = _cells(delimiter)
    if len(marks) * _NARROWEST_COLUMN > console.width:
        return [row for line in lines for row in styled(line).wrap(console, console.width)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, border_style="dim")
    for title, mark in zip(_cells(header, len(marks)), marks, strict=True):
        table.add_column(styled(title), justify=_justify(mark), overflow="fold")
    for line in body:
        table.add_row(*map(styled, _cells(line, len(marks))))
    rows = console.render_lines(table, pad=False)
    return [Text.assemble(*((part.text, part.style or "") for part in row)) for row in rows]


def _cells(line: str, most: int = 0) -> list[str]:
    """Surplus cells stay in the last one, where standard Markdown would drop them."""
    inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
    cells = [inner] if most == 1 else re.split(r"(?<!\\)\|", inner, maxsplit=max(most - 1, 0))
    return [cell.strip().replace("\\|", "|") for cell in cells] + [""] * (most - len(cells))


def _justify(mark: str) -> JustifyMethod:
    if not mark.endswith(":"):
        return "left"
    return "center" if mark.startswith(":") else "right"
