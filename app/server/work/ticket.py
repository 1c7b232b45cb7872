"""One request's link between the worker thread and the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress

from mlx_run.app.api.model import Model
from mlx_run.app.engine.stream import Stream
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.app.server.work.pool import Target
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import Error
from mlx_run.progress import Progress

Work = Callable[[Model], Stream | None]
"""Runs on a helper thread, since a prompt or a schema can take long to prepare. The worker then drives its stream."""


class Ticket:
    """An asynchronous iterator over a reply. Each piece joins all that is new since the one before."""

    tokenizer: Tokenizer
    context_length: int

    def __init__(
        self, target: Target, work: Work, changed: asyncio.Event, *, live: bool, is_own: bool, progress: Progress
    ) -> None:
        self.target = target
        self.work, self.is_own = work, is_own
        self.changed = changed
        """Set when there is news. The tickets of one request share it."""
        self.progress = progress
        self.reply = Reply()
        """Its stats are live, and the rest is complete once iteration ends."""
        self.started = self.cancelled = self.finished = False
        self.error: Error | None = None
        self.opening: Future[Stream | None] | None = None
        self._live, self._delivered = live, False
        self._stream: Stream | None = None
        self._pieces: deque[Piece] = deque()
        self._loop = asyncio.get_running_loop()

    def cancel(self) -> None:
        """Stops the work, from any thread. Iteration then ends as usual."""
        self.cancelled = True
        if (stream := self._stream) is not None:
            stream.cancel()

    async def wait_for_start(self) -> None:
        while not (self.started or self.finished):
            await self._wait()
        if self.error and not self.started:
            raise self.error

    def take(self) -> Piece | None:
        """All that is new. Read `finished` first: the last pieces arrive before it is set."""
        return Piece.joined([self._pieces.popleft() for _ in range(len(self._pieces))]) if self._pieces else None

    async def __aiter__(self) -> AsyncIterator[Piece]:
        while True:
            finished = self.finished
            if piece := self.take():
                yield piece
            elif not finished:
                await self._wait()
            elif self.error:
                raise self.error
            else:
                return

    async def _wait(self) -> None:
        await self.changed.wait()
        self.changed.clear()

    # The rest runs on the worker thread.

    def start(self, model: Model, stream: Stream | None) -> None:
        self.tokenizer, self.context_length, self._stream = model.tokenizer, model.context_length, stream
        if stream is None:
            self.finish()
            return
        self.reply, self.started = stream.reply, True
        if self.cancelled:
            stream.cancel()
        self._wake()

    def collect(self, *, deliver: bool) -> None:
        """Takes what the last pass made. The event loop hears of it if `deliver` is set, or at the end."""
        assert self._stream is not None
        self._pieces.extend(self._stream.poll())
        if self._stream.done:
            self.finish()
        elif self._live and self._pieces and (deliver or not self._delivered):
            self._delivered = True
            self._wake()

    def finish(self, error: Error | None = None) -> None:
        if error:
            self.cancel()
        self._stream, self.opening, self.error, self.finished = None, None, error, True
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            self._loop.call_soon_threadsafe(self.changed.set)
