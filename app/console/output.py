"""What commands show. Results go to standard output, and everything else to standard error."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from mlx_run.app.cluster import launched
from mlx_run.progress import Progress, silent

_CONTROLS: dict[int, str | None] = {
    code: None for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}
_CONTROLS[0x1B] = "␛"
_ERASE_LINE = "\r\x1b[K"
_DOWNLOADING = "Downloading"
_BAR_DELAY = 0.3
_BAR_INTERVAL = 0.1
_BAR_WIDTH = 24


def printable(text: str) -> str:
    """`text` without the control characters that a terminal would obey.

    It works character by character, so a sequence that is split between two pieces is harmless too.
    """
    return text.translate(_CONTROLS)


def has_keyboard() -> bool:
    """Whether standard input is a terminal that this process may read."""
    return has_input() and sys.stdin.isatty()


def has_input() -> bool:
    """Under mlx.launch, standard input is a pipe that never closes."""
    return sys.stdin is not None and not launched()


def dimmed(text: str, stream: TextIO) -> str:
    return f"\x1b[2m{text}\x1b[0m" if stream.isatty() and not os.environ.get("NO_COLOR") else text


def notice(line: str) -> None:
    print(dimmed(_one_line(line), sys.stderr), file=sys.stderr, flush=True)


def print_error(message: str) -> None:
    print(f"mlx-run: {_one_line(message)}", file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> None:
    """Plain columns, never wrapped or cut, so that a name can be copied whole. `right` lists those aligned right."""
    cells = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row))
        print("  ".join(padded).rstrip())


def _one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


@contextmanager
def progress_bar(model: str | None = None) -> Iterator[Progress]:
    """A `Progress` that draws on a terminal once a stage proves slow, and erases itself when the stage ends.

    A download of `model` is announced first.
    """
    if not sys.stderr.isatty():
        yield silent
        return
    bar = _Bar(model)
    try:
        yield bar.update
    finally:
        bar.erase()


def _announce(model: str, size: int) -> None:
    from mlx_run.app.system.memory import format_bytes, memory_limit

    notice(f"Fetching {model}, {format_bytes(size)}. Ctrl-C stops it; the same command resumes.")
    if size > (limit := memory_limit()):
        notice(f"That is more than this machine's {format_bytes(limit)} of memory for models.")


class _Bar:
    """Written out because importing a library's bar would delay every first token."""

    def __init__(self, model: str | None) -> None:
        self._model = model
        self._stage: str | None = None
        self._started = self._due = 0.0
        self._done_at_start = 0
        self._shown = False

    def update(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done >= total:
            self._stage = None
            self.erase()
        elif stage != self._stage:
            self._stage, self._started, self._done_at_start, self._due = stage, now, done, now + _BAR_DELAY
            if stage == _DOWNLOADING and self._model:
                _announce(self._model, total)
        elif now >= self._due:
            self._due = now + _BAR_INTERVAL
            self._draw(stage, done, total, (done - self._done_at_start) / (now - self._started))

    def erase(self) -> None:
        if self._shown:
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
            self._shown = False

    def _draw(self, stage: str, done: int, total: int, rate: float) -> None:
        from mlx_run.app.system.memory import format_bytes

        line = f"{stage} {('━' * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, '·')} {100 * done // total:2}%"
        if stage == _DOWNLOADING:
            line += f" of {format_bytes(total)}, {max(rate, 0) / 1e6:.1f} MB/s"
        if rate > 0:
            minutes, seconds = divmod(round((total - done) / rate), 60)
            line += f", {minutes}:{seconds:02} left"
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        self._shown = True
        print(_ERASE_LINE + line[: columns - 1], end="", file=sys.stderr, flush=True)
