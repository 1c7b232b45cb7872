"""Replies that the page has asked for. Each is a task of the server's, so it needs no page to stay open."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mlx_run.app.chat.conversation import Conversation, Message, chat_messages, retry_options
from mlx_run.app.chat.store import History
from mlx_run.app.exchange.reply import Stats
from mlx_run.app.server.page.incremental import IncrementalMarkdown
from mlx_run.app.server.work.errors import InternalError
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


@dataclass(frozen=True)
class Turn:
    """What a reply follows. The messages that it replaces stay in the store until it has something to show."""

    conversation: Conversation
    model: str
    keep: int
    edited: Message | None = None
    """A new wording of the question at `keep`."""

    @property
    def messages(self) -> tuple[Message, ...]:
        return self.conversation.messages[: self.keep] + ((self.edited,) if self.edited else ())

    @property
    def replaced(self) -> Message | None:
        return next(iter(self.conversation.messages[self.keep :]), None)


def figures(stats: Stats, context: int | None) -> dict[str, Any]:
    return {"rate": stats.decode_rate, "used": stats.prompt_tokens + stats.reply_tokens, "context": context}


class LiveReply:
    def __init__(self, turn: Turn, worker: Worker, history: History) -> None:
        self.turn = turn
        self.error: Error | None = None
        self.saved_as = turn.conversation.id
        """Another id if the terminal chat changed the conversation meanwhile."""
        self.job: Ticket | None = None
        self._history = history
        self._parts: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._progress = {"stage": "Starting", "done": 0, "total": 0}
        self._generating = asyncio.create_task(self._generate(worker))
        self.task = asyncio.create_task(self._conclude())

    async def stop(self) -> None:
        """Returns once what was written is saved."""
        if self.job:
            self.job.cancel()
        else:
            self._generating.cancel()
        await asyncio.wait([self.task])

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        """All of the reply so far, then what is added. Only a reply that somebody watches is rendered."""
        markdown = {kind: IncrementalMarkdown() for kind in self._parts}
        seen = dict.fromkeys(self._parts, 0)
        sent: dict[str, Any] = {"notices": []}
        while not self.task.done():
            event = {key: value for key, value in self._state().items() if sent.get(key) != value}
            sent |= event
            for kind, parts in self._parts.items():
                if text := "".join(parts[seen[kind] :]):
                    seen[kind] = len(parts)
                    event[kind] = markdown[kind].feed(text)
            if event:
                yield event
            await asyncio.wait([self.task], timeout=UPDATE_SECONDS if any(seen.values()) else FIRST_WORD_SECONDS)
        yield {"end": self.saved_as}

    def _state(self) -> dict[str, Any]:
        if self.job is None:
            return {"progress": self._progress}
        reply = self.job.reply
        state = {"notices": list(reply.notices), "figures": figures(reply.stats, self.job.context_length)}
        return state if reply.stats.reply_tokens else state | {"progress": self._progress}

    def _note_progress(self, stage: str, done: int, total: int) -> None:
        self._progress = {"stage": stage, "done": done, "total": total}

    def _open(self, model: "Model") -> "Stream":
        turn, options = self.turn, self.turn.conversation.options
        if turn.replaced and not turn.edited:
            options = retry_options(options, model.defaults)
        self._note_progress("Reading the prompt", 0, 0)
        messages = chat_messages(turn.conversation.system, turn.messages)
        return model.stream_chat(messages, **options, progress=self._note_progress)

    async def _generate(self, worker: Worker) -> None:
        async with worker.generate(self.turn.model, self._open, progress=self._note_progress) as self.job:
            async for piece in self.job:
                self._parts["reasoning"].append(piece.reasoning)
                self._parts["text"].append(piece.text)

    async def _conclude(self) -> None:
        """Saves whatever was written, however the writing ended."""
        (outcome,) = await asyncio.gather(self._generating, return_exceptions=True)
        try:
            await asyncio.to_thread(self._save, failed=isinstance(outcome, Exception))
        except Exception as error:
            outcome = error
        if isinstance(outcome, Error):
            self.error = outcome
        elif isinstance(outcome, Exception):
            log.error("A reply failed", exc_info=outcome)
            self.error = InternalError()

    def _save(self, *, failed: bool) -> None:
        turn = self.turn
        added = [turn.edited] if turn.edited else []
        text, reasoning = ("".join(self._parts[kind]) for kind in ("text", "reasoning"))
        ending = self.job.reply.finish_reason if self.job and not failed else None
        if self.job and (text or reasoning or ending in ("stop", "length")):
            answer = Message.from_reply(self.job.reply, turn.model)
            added.append(replace(answer, content=text, reasoning=reasoning, finish_reason=ending))
        elif failed or not added:
            return
        saved = self._history.append(turn.conversation, *added, keep=turn.keep)
        self.saved_as = saved.id
        # After a failure in mid-reply, trying again replaces what was just saved.
        self.turn = Turn(saved, turn.model, len(turn.messages))
