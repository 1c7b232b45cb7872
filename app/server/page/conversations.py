"""The routes that list, show and change conversations, and that ask for replies."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from typing import Any

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlx_run.app.chat.conversation import Attachment, Conversation, Message, title_for
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.server.page.replies import LiveReply, Turn
from mlx_run.app.server.page.views import conversation_view
from mlx_run.app.server.web.bodies import Body, read_body
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import InputError

PAGE_SIZE = 60


class Settings(Body):
    system: str = ""
    temperature: float | None = Field(None, ge=0)

    def options(self, conversation: Conversation) -> dict[str, Any]:
        """Keeps the options that only the terminal chat can set."""
        options = conversation.options | {"temperature": self.temperature}
        return {name: value for name, value in options.items() if value is not None}


class Change(Body):
    title: str | None = None
    settings: Settings | None = None


class File(Body):
    name: str
    text: str


class Ask(Settings):
    """With text or files, a new question. With `replace`, a retry or, with text too, an edit. Else, just a reply."""

    model: str = Field(min_length=1)
    conversation: int | None = None
    replace: int | None = None
    text: str = ""
    files: list[File] = Field(default_factory=list)

    def question(self) -> Message | None:
        parts = [*(str(Attachment(file.name, file.text)) for file in self.files), self.text]
        content = "\n\n".join(part for part in parts if part.strip())
        return Message("user", content) if content else None


def _count(request: Request, name: str) -> int:
    text = request.query_params.get(name, "0")
    if not (text.isdecimal() and len(text) < 10):
        raise InputError(f"`{name}` must be a whole number of up to nine digits.")
    return int(text)


class Conversations:
    """The store is used on other threads: another process may hold its lock, and API clients share this loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._history = History()
        self._replies: dict[int, LiveReply] = {}  # The latest of each conversation, while it runs or if it failed.
        self._saved_as: dict[int, int] = {}  # Where each conversation's last reply went, for a page that asks late.
        self._contexts: dict[str, int] = {}
        self._changing = asyncio.Lock()

    async def index(self, request: Request) -> Response:
        query, offset = request.query_params.get("query", ""), _count(request, "offset")
        found = await asyncio.to_thread(self._history.listings, query, limit=PAGE_SIZE + 1, offset=offset)
        return JSONResponse({"conversations": list(map(asdict, found[:PAGE_SIZE])), "more": len(found) > PAGE_SIZE})

    async def show(self, request: Request) -> Response:
        reply = self._replies.get(request.path_params["id"])  # First: one that ends during the read is then watched.
        conversation = await self._get(request.path_params["id"])
        if reply and reply.error and reply.turn.conversation.messages != conversation.messages:
            reply = None  # The terminal chat has gone on since the failure.
        start = _count(request, "start")
        return JSONResponse(await asyncio.to_thread(conversation_view, conversation, reply, start, self._contexts))

    async def change(self, request: Request) -> Response:
        change = await read_body(request, Change)
        conversation = await self._get(request.path_params["id"])
        fields: dict[str, Any] = {"title": change.title}
        if change.settings:
            fields |= {"system": change.settings.system, "options": change.settings.options(conversation)}
        changed = await asyncio.to_thread(self._history.update, conversation.id, **fields)
        return JSONResponse({"title": changed.title})

    async def delete(self, request: Request) -> Response:
        async with self._changing:
            conversation = await self._get(request.path_params["id"])
            await self._stop(conversation.id)
            await asyncio.to_thread(self._history.delete, conversation.id)
        return JSONResponse({})

    async def ask(self, request: Request) -> Response:
        ask = await read_body(request, Ask)
        async with self._changing:
            before = Conversation() if ask.conversation is None else await self._get(ask.conversation)
            earlier = self._replies.get(before.id)
            if earlier and not earlier.task.done():
                raise HTTPException(409, "Another window is writing a reply in this chat. Wait for it, or stop it.")
            turn = await asyncio.to_thread(self._prepare, before, ask)
            reply = self._replies[turn.conversation.id] = LiveReply(turn, self._worker, self._history)
            reply.task.add_done_callback(lambda _: self._retire(reply, turn.conversation.id))
        start = min(turn.keep, len(before.messages))
        view = conversation_view(turn.conversation, reply, start, self._contexts)
        return JSONResponse(view | {"follows": before.messages[start - 1].id if start else None})

    async def watch(self, request: Request) -> Response:
        conversation_id = request.path_params["id"]
        reply = self._replies.get(conversation_id)

        async def lines() -> AsyncIterator[str]:
            if reply is None:
                yield json.dumps({"end": self._saved_as.get(conversation_id, conversation_id)}) + "\n"
                return
            async for event in reply.events():
                yield json.dumps(event) + "\n"

        # Told not to sniff the type, a browser hands over the first bytes without waiting for more.
        headers = {"X-Content-Type-Options": "nosniff"}
        return StreamingResponse(lines(), media_type="application/x-ndjson", headers=headers)

    async def stop(self, request: Request) -> Response:
        await self._stop(request.path_params["id"])
        return JSONResponse({})

    async def _stop(self, conversation_id: int) -> None:
        """Also forgets a reply that failed."""
        if reply := self._replies.get(conversation_id):
            await reply.stop()
            if self._replies.get(conversation_id) is reply:
                del self._replies[conversation_id]

    def _retire(self, reply: LiveReply, conversation_id: int) -> None:
        if reply.job:
            self._contexts[reply.turn.model] = reply.job.context_length
        if self._replies.get(conversation_id) is reply:
            del self._replies[conversation_id]
            self._saved_as[conversation_id] = reply.saved_as
            if reply.error:
                self._replies[reply.saved_as] = reply

    async def _get(self, conversation_id: int) -> Conversation:
        try:
            return await asyncio.to_thread(self._history.get, conversation_id)
        except ConversationNotFoundError:
            raise HTTPException(404, "This conversation has been deleted. Start a new chat.") from None

    def _prepare(self, conversation: Conversation, ask: Ask) -> Turn:
        """Saves the settings and a new question, so that nothing that goes wrong later can lose them."""
        question, ids = ask.question(), [message.id for message in conversation.messages]
        if ask.replace is not None and ask.replace not in ids:
            raise HTTPException(409, "That message was changed in another window. Open the conversation again.")
        keep = len(ids) if ask.replace is None else ids.index(ask.replace)
        if not (question or (keep and conversation.messages[keep - 1].role == "user")):
            raise InputError("There is no question to reply to. Write a message.")

        main = self._worker.pool.main  # It may have been given as a path, and then the terminal chat needs that.
        model = str(main.path) if main and main.name == ask.model else ask.model
        settings: dict[str, Any] = {"model": model, "system": ask.system, "options": ask.options(conversation)}
        if ids:
            conversation = self._history.update(conversation.id, **settings)
        else:
            conversation = replace(conversation, title=title_for(ask.text) if ask.text.strip() else "", **settings)
        if question and ask.replace is None:
            conversation = self._history.append(conversation, question)
            return Turn(conversation, ask.model, len(conversation.messages))
        return Turn(conversation, ask.model, keep, question and replace(question, id=ids[keep]))
