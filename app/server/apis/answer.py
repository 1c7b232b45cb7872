"""Answering a generation request, whole or as server-sent events, for as long as its client is there."""

import asyncio
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mlx_run.app.exchange.reply import CallPart, Piece
from mlx_run.app.server.apis.fields import Json
from mlx_run.app.server.apis.generation import Generation
from mlx_run.app.server.web.errors import reported
from mlx_run.app.server.web.log import CLIENT_LEFT, entry_of
from mlx_run.app.server.work.ticket import Ticket
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error

QUIET_SECONDS = 4.0
"""Clients give up on a silent stream. A reply that has not started by then can no longer be refused with a status."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def runs(piece: Piece) -> Iterator[tuple[str, Any]]:
    """For the APIs that write a reply as a row of blocks: each "reasoning", "text" and "call" (a part), in order."""
    yield from (("call", part) for part in piece.call_parts if not part.name)
    yield from ((kind, text) for kind, text in (("reasoning", piece.reasoning), ("text", piece.text)) if text)
    yield from (("call", part) for part in piece.call_parts if part.name)


def finished_calls(piece: Piece) -> tuple[CallPart, ...]:
    """Of a whole reply. One that broke off is in its text."""
    return tuple(part for part in piece.call_parts if part.last)


class Answer(Response, ABC):
    """Each API supplies the shapes: `whole`, or the events of `opening`, `delta`, `heartbeat` and `closing`."""

    names_events: ClassVar[bool] = False
    end_of_stream: ClassVar[bytes] = b""
    tickets: list[Ticket]

    def __init__(self, worker: Worker, generation: Generation) -> None:
        super().__init__()
        self.generation = generation
        self.created = int(time.time())
        self.is_live = generation.stream
        """Whether `admitted` must see the pieces as they come."""
        self._worker = worker

    @property
    def ticket(self) -> Ticket:
        return self.tickets[0]

    def admitted(self, index: int, piece: Piece) -> Piece:
        """What the client gets of a piece of one of the request's replies."""
        return piece

    @abstractmethod
    def whole(self, pieces: list[Piece]) -> Json: ...

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def delta(self, index: int, piece: Piece) -> Iterable[Json]: ...

    @abstractmethod
    def heartbeat(self) -> Iterable[Json]:
        """Events that say nothing. A comment would not do: Codex does not count it."""

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    def failure(self, body: Json) -> Iterable[Json]:
        yield body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        disconnect.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not disconnect.done():
                raise
            entry_of(scope).status, entry_of(scope).reason = CLIENT_LEFT, "The client left."
        finally:
            disconnect.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        worker, entry = self._worker, entry_of(scope)
        target = await worker.find(self.generation.model, or_main=True)
        entry.model, works = target.name, self.generation.works(worker.settings.sampling)
        with worker.submit(target, works, live=self.is_live) as self.tickets:
            try:
                await (self._stream(scope, send) if self.generation.stream else self._whole(scope, receive, send))
            finally:
                entry.replies = [ticket.reply.stats for ticket in self.tickets]

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        replies: list[list[Piece]] = [[] for _ in self.tickets]
        async for index, piece in self._pieces():
            replies[index].append(piece)
        await JSONResponse(self.whole(list(map(Piece.joined, replies))), headers=self._notices())(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        written = time.monotonic()

        async def write(events: Iterable[Json]) -> None:
            nonlocal written
            if body := self._framed(events):
                written = time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(written + QUIET_SECONDS - time.monotonic())
                if time.monotonic() >= written + QUIET_SECONDS:
                    await write(self.heartbeat())

        with suppress(TimeoutError):
            await asyncio.wait_for(self.ticket.wait_for_start(), QUIET_SECONDS)
        headers = self._notices() | {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        await write(self.opening())
        beating = asyncio.create_task(keep_alive())
        try:
            async for index, piece in self._pieces():
                await write(self.delta(index, piece))
            last = self._framed(self.closing()) + self.end_of_stream
        except Error as error:
            last = self._framed(self.failure(reported(scope, error)))
        finally:
            beating.cancel()
        await send({"type": "http.response.body", "body": last})

    async def _pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        running = dict(enumerate(self.tickets))
        while True:
            self.ticket.changed.clear()
            for index, ticket in list(running.items()):
                finished = ticket.finished
                if (piece := ticket.take()) or (finished and not ticket.error):
                    yield index, self.admitted(index, piece or Piece())
                if finished and (error := running.pop(index).error):
                    raise error
            if not running:
                return
            await self.ticket.changed.wait()

    def _notices(self) -> dict[str, str]:
        notices = quote(" ".join(self.ticket.reply.notices), safe=string.punctuation + " ")
        return {"x-mlx-run-notice": notices} if notices else {}

    def _framed(self, events: Iterable[Json]) -> bytes:
        # Some clients also split lines at U+2028 and its like, so only ASCII is sent.
        return b"".join(
            (f"event: {event['type']}\n".encode() if self.names_events else b"")
            + b"data: %b\n\n" % to_json(event, ensure_ascii=True)
            for event in events
        )
