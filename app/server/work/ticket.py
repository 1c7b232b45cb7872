"""One request's link between the worker thread and the event loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

from mlx_run.app.api.model import Model
from mlx_run.app.engine.stream import Stream
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.app.server.work.pool import Target
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.progress import Progress

Work = Callable[[Model], Stream | None]
"""Runs on the worker thread, which then drives the stream that it returns."""


def joined(pieces: Sequence[Piece]) -> Piece:
    return Piece(
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
        tokens=tuple(token for piece in pieces for token in piece.tokens),
        logprobs=tuple(logprob for piece in pieces for logprob in piece.logprobs),
    )


class Ticket:
    """An asynchronous iterator over a reply. Each piece joins all that is new since the one before."""

    tokenizer: Tokenizer
    context_length: int

    def __init__(self, target: Target, work: Work, *, live: bool, progress: Progress) -> None:
        self.target = target
        self.work = work
        self.progress = progress
        self.reply = Reply()
        """Its stats are live, and the rest is complete once iteration ends."""
        self.cancelled = False
        self.finished = False
        self._live = live
        self._stream: Stream | None = None
        self._started = False
        self._error: Exception | None = None
        self._pieces: deque[Piece] = deque()
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()

    @property
    def model_name(self) -> str:
        return self.target.name

    def cancel(self) -> None:
        """Stops the work, from any thread. Iteration then ends as usual."""
        self.cancelled = True
        if (stream := self._stream) is not None:
            stream.cancel()

    async def wait_for_start(self) -> None:
        while not (self._started or self.finished):
            await self._wait()
        if self._error and not self._started:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[Piece]:
        while True:
            finished = self.finished  # read first: the last pieces arrive before it is set
            if self._pieces:
                yield joined([self._pieces.popleft() for _ in range(len(self._pieces))])
            elif not finished:
                await self._wait()
            elif self._error:
                raise self._error
            else:
                return

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    # The rest runs on the worker thread.

    def start(self, model: Model) -> None:
        self.tokenizer, self.context_length = model.tokenizer, model.context_length
        self._stream = self.work(model)
        if self._stream is None:
            self.finish()
            return
        self.reply, self._started = self._stream.reply, True
        if self.cancelled:
            self._stream.cancel()
        self._wake()

    def collect(self, *, deliver: bool) -> None:
        """Takes what the last pass made. The event loop hears of it if `deliver` is set, or at the end."""
        assert self._stream is not None
        self._pieces.extend(self._stream.poll())
        if self._stream.done:
            self.finish()
        elif deliver and self._live and self._pieces:
            self._wake()

    def finish(self, error: Exception | None = None) -> None:
        if error:
            self.cancel()
        self._stream, self._error, self.finished = None, error, True
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody waits
            self._loop.call_soon_threadsafe(self._changed.set)
