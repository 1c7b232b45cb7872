"""The routes that list, show and change conversations, and that ask for replies."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from mlx_run.app.chat.chat import Chat, Turn
from mlx_run.app.chat.conversation import ROOT, Attachment, Conversation
from mlx_run.app.chat.defaults import model_ref, new_conversation, set_defaults, unaliased
from mlx_run.app.library.files import exists
from mlx_run.app.server.page.open_chats import OpenChats
from mlx_run.app.server.page.replies import LiveReply
from mlx_run.app.server.page.views import OpenChat, settings_view
from mlx_run.app.server.web.bodies import Body, read_body
from mlx_run.app.server.work.pool import Target
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import InputError

PAGE_SIZE = 60
UNDO_SECONDS = 12
"""The page offers ten, and its request needs a moment."""

Temperature = Annotated[float, Field(ge=0, le=1e6)] | None


class Defaults(Body):
    system: str = ""
    temperature: Temperature = None


class Settings(Body):
    """Only what changes, so that a window never undoes another's choice."""

    system: str | None = None
    options: dict[Literal["temperature"], Temperature] = Field(default_factory=dict)

    def apply(self, chat: Chat) -> None:
        if changes := self.model_dump(include={"system", "options"}, exclude_defaults=True):
            chat.change(**changes)


class Change(Settings):
    title: str | None = None
    show: int | None = None


class File(Body):
    name: str
    text: str


class Ask(Settings):
    """A question after the message `after`, a new wording of `edit`, or another reply in place of `retry`."""

    model: str = Field(min_length=1)
    conversation: int | None = None
    after: int | None = None
    edit: int | None = None
    retry: int | None = None
    text: str = ""
    files: list[File] = Field(default_factory=list)
    key: str | None = None
    """A request that is repeated, because its answer was lost, has the same key and asks nothing more."""


def _number(text: str | None, name: str, *, signed: bool = True) -> int | None:
    digits = text and (text.removeprefix("-") if signed else text)
    if digits is not None and not (digits.isdecimal() and len(digits) < 19):
        raise InputError(f"`{name}` must be a whole number.")
    return None if text is None else int(text)


def _id(request: Request) -> int:
    return _number(request.path_params["id"], "id") or 0


def _view(opened: OpenChat, request: Request, *, tip: int | None = None) -> Response:
    query = request.query_params
    start = _number(query.get("start"), "start", signed=False)
    return JSONResponse(opened.view(_number(query.get("tip"), "tip") if tip is None else tip, start))


class Conversations:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._chats = OpenChats()
        self._history, self._run = self._chats.history, self._chats.run
        self._deleted: dict[int, tuple[Conversation, asyncio.TimerHandle]] = {}
        """Gone from the store already, so that no crash can leave one behind."""
        self._replies_begun_and_ended = 0
        self._changing = asyncio.Lock()

    async def index(self, request: Request) -> Response:
        query = request.query_params
        offset = _number(query.get("offset"), "offset", signed=False) or 0
        found = await asyncio.to_thread(
            self._history.listings, query.get("query", ""), limit=PAGE_SIZE + 1, offset=offset
        )
        return JSONResponse({"conversations": list(map(asdict, found[:PAGE_SIZE])), "more": len(found) > PAGE_SIZE})

    async def state(self, request: Request) -> Response:
        """What a page asks every second or so. The stamp changes with any conversation."""
        if request.method == "PUT":
            await self._run(set_defaults, **dict(await read_body(request, Defaults)))
        stamp = f"{await self._run(self._history.stamp)} {self._replies_begun_and_ended}"
        return JSONResponse({"stamp": stamp, "defaults": settings_view(await self._run(new_conversation))})

    async def show(self, request: Request) -> Response:
        def show() -> Response:
            opened = self._chats.get(_id(request))
            if match := _number(request.query_params.get("match"), "match"):  # A search found it, in any version.
                opened.chat.look_at(match)
                opened.chat.follow()
                if opened.chat.conversation.tip == match:
                    return _view(opened, request, tip=opened.chat.conversation.latest_under(match))
            return _view(opened, request)

        return await self._run(show)

    async def change(self, request: Request) -> Response:
        change = await read_body(request, Change)

        def apply() -> Response:
            opened = self._chats.get(_id(request))
            change.apply(opened.chat)
            if change.title is not None:
                opened.chat.rename(change.title)
            if change.show is not None:
                opened.chat.show(change.show)
            if opened.chat.problem and change.title is not None:
                raise opened.chat.problem
            return JSONResponse({"title": opened.chat.conversation.title, "tip": opened.chat.conversation.tip})

        response = await self._run(apply)
        self._chats.keep_saving()
        return response

    async def delete(self, request: Request) -> Response:
        async with self._changing:
            opened = await self._run(self._chats.get, _id(request))
            if opened.reply:
                await opened.reply.stop()
            deleted = await self._run(self._history.take_out, opened.chat.conversation.id)
            await self._run(self._chats.close, opened)
            forgetting = asyncio.get_running_loop().call_later(UNDO_SECONDS, self._deleted.pop, deleted.id)
            self._deleted[deleted.id] = deleted, forgetting
        return JSONResponse({})

    async def undelete(self, request: Request) -> Response:
        async with self._changing:
            if _id(request) not in self._deleted:
                raise HTTPException(404, "It is too late to bring that conversation back.")
            deleted, forgetting = self._deleted[_id(request)]
            forgetting.cancel()  # If the store cannot take it now, the user can try again.
            await self._run(self._history.put_back, deleted)
            del self._deleted[deleted.id]
        return JSONResponse({})

    async def ask(self, request: Request) -> Response:
        ask = await read_body(request, Ask)
        async with self._changing:
            opened = next((each for each in self._chats.all if ask.key and each.asked_with == ask.key), None)
            if opened is None:
                opened, turn, model = await self._run(self._prepare, ask)
                opened.reply, opened.asked_with = LiveReply(turn, model, self._worker, self._chats.thread), ask.key
                opened.reply.task.add_done_callback(self._ended)
                self._replies_begun_and_ended += 1
            return await self._run(_view, opened, request, tip=opened.reply and opened.reply.turn.tip)

    async def watch(self, request: Request) -> Response:
        reply = (await self._run(self._chats.get, _id(request))).reply

        async def lines() -> AsyncIterator[str]:
            if reply is None:
                yield json.dumps({"end": True}) + "\n"
                return
            async for event in reply.events():
                yield json.dumps(event) + "\n"

        # Told not to sniff the type, a browser hands over the first bytes without waiting for more.
        headers = {"X-Content-Type-Options": "nosniff"}
        return StreamingResponse(lines(), media_type="application/x-ndjson", headers=headers)

    async def stop(self, request: Request) -> Response:
        if (opened := self._chats.find(_id(request))) and opened.reply:
            await opened.reply.stop()
        return JSONResponse({})

    def _ended(self, _: object) -> None:
        self._replies_begun_and_ended += 1
        self._chats.keep_saving()

    def _prepare(self, ask: Ask) -> tuple[OpenChat, Turn, str | Target]:
        """Saves the question at once: the model may take minutes to load, and the page may close."""
        is_new = ask.conversation is None
        opened = OpenChat(Chat(new_conversation(), self._history)) if is_new else self._chats.get(ask.conversation or 0)
        if opened.is_busy:
            raise HTTPException(409, "Another window is writing a reply in this chat. Wait for it, or stop it.")
        chat = opened.chat
        model, ref = self._model(ask.model, chat.conversation)
        chat.look_at(ask.after or ROOT)
        if ask.after is None:
            chat.follow()
        ask.apply(chat)
        if ask.retry is not None:
            turn = chat.retry(ask.retry)
        elif ask.edit is not None:
            turn = chat.edit(ask.text, ask.edit)
        else:
            turn = chat.send(ask.text, [Attachment(file.name, file.text) for file in ask.files])
        if ref != chat.conversation.model:
            chat.change(model=ref)
        turn.begin()
        return self._chats.keep(opened), turn, model

    def _model(self, name: str, conversation: Conversation) -> tuple[str | Target, str]:
        """What to run, and what to save as the conversation's model. A path is taken only from the store."""
        main = self._worker.pool.main
        if main and (name == main.name or (name == str(main.path) and not main.manifest)):
            return main, model_ref(main.name, main.path)
        if not name.startswith("/"):
            return name, unaliased(name)
        if name != conversation.model:
            raise InputError("The page runs the models that it lists, and no other path. Choose one of them.")
        can_load = exists(Path(name)) and not self._worker.pool.pinned  # Otherwise it fails as an unknown name does.
        return (Target(Path(name).name, Path(name)) if can_load else name), name
