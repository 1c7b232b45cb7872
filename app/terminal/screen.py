"""Drawing a reply as it streams."""

import math
import time
from collections.abc import Callable

from rich.console import Console
from rich.control import Control
from rich.segment import ControlType, Segment, Segments
from rich.text import Text

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.terminal.markdown import MarkdownStream, fitted

_FRAME_SECONDS = 1 / 30
_SLOWEST_FRAME_SECONDS = 0.25
_DRAWING_SHARE = 0.01
"""Frames are spaced so that drawing unsettled text takes about this much of the model's time."""
_ERASE_ROW_ABOVE = Control((ControlType.CURSOR_UP, 1), ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))


class ReplyView:
    """Settled rows are printed once. Only the unsettled ones under them are redrawn, and never more than fit."""

    def __init__(self, console: Console, clock: Callable[[], float] = time.monotonic) -> None:
        self._console = console
        self._clock = clock
        self._redraws = console.is_terminal and not console.is_dumb_terminal
        self._markdown = MarkdownStream(console)
        self._in_reasoning = False
        self._has_text = False
        self._unread: list[str] = []
        self._live: list[Text] = []
        self._due = 0.0

    def add(self, piece: Piece) -> None:
        """For the next frame, or for `close`."""
        self._add(piece.reasoning, reasoning=True)
        self._add(piece.text, reasoning=False)

    def show(self, piece: Piece) -> None:
        self.add(piece)
        if self._unread and self._clock() >= self._due:
            settled = self._read()
            started = time.thread_time()
            self._draw(settled, self._markdown.preview() if self._redraws else [])
            pause = (time.thread_time() - started) / _DRAWING_SHARE
            self._due = self._clock() + min(max(pause, _FRAME_SECONDS), _SLOWEST_FRAME_SECONDS)

    def close(self) -> None:
        """Draw the rest, and a blank row under it."""
        self._draw(self._read() + self._markdown.finish() + [Text()] * self._has_text, [])
        self._markdown, self._has_text = MarkdownStream(self._console), False

    def _add(self, text: str, *, reasoning: bool) -> None:
        if not text:
            return
        if reasoning != self._in_reasoning:
            self.close()
            self._in_reasoning = reasoning
        self._has_text = self._has_text or not text.isspace()
        self._unread.append(text)

    def _read(self) -> list[Text]:
        text, self._unread = "".join(self._unread), []
        return self._markdown.feed(text)

    def _draw(self, settled: list[Text], unsettled: list[Text]) -> None:
        width, height = self._console.size
        # Wrapped here, not by the terminal, so that the count of rows to erase is certain.
        live = [part for row in unsettled for part in fitted(row, self._console, width)][-max(height - 2, 1) :]
        rows = settled + live
        same = 0
        while same < min(len(rows), len(self._live)) and rows[same] == self._live[same]:
            same += 1
        # A row takes several if the window has been narrowed since it was drawn.
        stale = sum(max(math.ceil(row.cell_len / width), 1) for row in self._live[same:])
        segments = [_ERASE_ROW_ABOVE.segment] * stale
        for row in rows[same:]:
            segments += [*row.render(self._console), Segment.line()]
        self._console.print(Segments(segments), style="dim" if self._in_reasoning else None, crop=False)
        self._live = live
