"""Replies that the page has asked for. Each is a task of the server's, so it needs no page to stay open."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, cast

from mlx_run.app.chat.chat import Turn
from mlx_run.app.exchange.reply import Stats
from mlx_run.app.server.page.incremental import IncrementalMarkdown
from mlx_run.app.server.work.errors import InternalError
from mlx_run.app.server.work.pool import Target
from mlx_run.app.server.work.ticket import Ticket
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error

if TYPE_CHECKING:
    from mlx_run.app.api.model import Model
    from mlx_run.app.engine.stream import Stream

UPDATE_SECONDS = 0.1 if sys.platform == "darwin" else 0.25
"""Each update costs the browser a frame. Where the model runs on the CPU, that time is taken from it."""
FIRST_WORD_SECONDS = 0.02
log = logging.getLogger(__name__)


def figures(stats: Stats, context: int | None) -> dict[str, Any]:
    return {"rate": stats.decode_rate, "used": stats.prompt_tokens + stats.reply_tokens, "context": context}


class LiveReply:
    def __init__(self, turn: Turn, model: str | Target, worker: Worker, chat_thread: Executor) -> None:
        self.turn = turn
        self.model = model.name if isinstance(model, Target) else model
        self.error: Error | None = None
        self.job: Ticket | None = None
        self._progress = {"stage": "Starting", "done": 0, "total": 0}
        self._generating = asyncio.create_task(self._generate(model, worker))
        self.task = asyncio.create_task(self._record(chat_thread))

    async def stop(self) -> None:
        """Returns once what was written is saved."""
        self._cancel()
        await asyncio.wait([self.task])

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        """All of the reply so far, then what is added. Only a reply that somebody watches is rendered."""
        markdown = {kind: IncrementalMarkdown() for kind in self.turn.parts}
        seen = dict.fromkeys(self.turn.parts, 0)
        sent: dict[str, Any] = {"notices": []}
        while not self.task.done():
            event = {key: value for key, value in self._state().items() if sent.get(key) != value}
            sent |= event
            for kind, parts in self.turn.parts.items():
                if text := "".join(parts[seen[kind] :]):
                    seen[kind] = len(parts)
                    event[kind] = markdown[kind].feed(text)
            if event:
                yield event
            await asyncio.wait([self.task], timeout=UPDATE_SECONDS if any(seen.values()) else FIRST_WORD_SECONDS)
        yield {"end": True, "tip": self.turn.tip}

    def _cancel(self) -> None:
        (self.job or self._generating).cancel()

    def _state(self) -> dict[str, Any]:
        if self.job is None:
            return {"progress": self._progress}
        reply = self.job.reply
        state = {
            "notices": list(reply.notices),
            "figures": figures(reply.stats, self.job.context_length),
            "tip": self.turn.tip,  # A page that loses the server goes on from there.
        }
        return state if reply.stats.reply_tokens else state | {"progress": self._progress}

    def _note_progress(self, stage: str, done: int, total: int) -> None:
        self._progress = {"stage": stage, "done": done, "total": total}

    def _open(self, model: "Model") -> "Stream":
        self._note_progress("Reading the prompt", 0, 0)
        return cast("Stream", self.turn.open(model, self._note_progress))

    async def _generate(self, model: str | Target, worker: Worker) -> None:
        try:
            async with worker.generate(model, self._open, progress=self._note_progress) as self.job:
                async for piece in self.job:
                    self.turn.add(piece)
        except Error as error:
            self.error = error
        except Exception:
            log.exception("A reply failed")
            self.error = InternalError()

    async def _record(self, chat_thread: Executor) -> None:
        """Saves whatever is written, however the writing ends."""
        try:
            while not (await asyncio.wait([self._generating], timeout=UPDATE_SECONDS))[0]:
                await asyncio.wrap_future(chat_thread.submit(self.turn.save_if_due))
                if self.turn.chat.deleted:
                    self._cancel()
        finally:
            ending = chat_thread.submit(self.turn.end, failed=bool(self.error) or not self._generating.done())
            try:
                await asyncio.shield(asyncio.wrap_future(ending))
            finally:
                ending.result()  # even when the server's exit has cancelled this task
