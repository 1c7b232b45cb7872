"""Answering a generation request, whole or as server-sent events, for as long as its client is there."""

import asyncio
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.generation import Generation
from mlx_run.app.server.web.errors import error_body
from mlx_run.app.server.work.ticket import Ticket, joined
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Answer(Response, ABC):
    """Each API supplies the shapes: `whole`, or the events of `opening`, `delta` and `closing`."""

    job: Ticket
    end_of_stream = b""

    def __init__(self, worker: Worker, generation: Generation) -> None:
        super().__init__()
        self.generation = generation
        self.created = int(time.time())
        self.call_count = 0
        """Tool calls in the pieces so far, the one in hand included."""
        self._worker = worker

    @abstractmethod
    def whole(self, piece: Piece) -> Json: ...

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def delta(self, piece: Piece) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self) -> Iterable[Json]: ...

    def event(self, data: Json) -> bytes:
        # Some clients also split lines at U+2028 and its like, so only ASCII is sent.
        return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"

    @property
    def finish_reason(self) -> str:
        """In OpenAI's words."""
        if self.job.reply.finish_reason == "length":
            return "length"
        return "tool_calls" if self.call_count else "stop"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        disconnect = asyncio.ensure_future(receive())  # the body has been read, so nothing else can come
        disconnect.add_done_callback(lambda _: answering.cancel())
        try:
            await answering
        except asyncio.CancelledError:
            if not disconnect.done():
                raise
        finally:
            disconnect.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self.generation
        async with self._worker.generate(generation.model, generation.open) as self.job:
            notices = quote(" ".join(self.job.reply.notices), safe=string.punctuation + " ")
            headers = {"x-mlx-run-notice": notices} if notices else {}
            if not generation.stream:
                whole = self.whole(joined([piece async for piece in self._pieces()]))
                await JSONResponse(whole, headers=headers)(scope, receive, send)
                return
            headers |= {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
            raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
            await self._stream(scope["path"], send)

    async def _stream(self, path: str, send: Send) -> None:
        async def write(events: Iterable[Json]) -> None:
            if body := b"".join(map(self.event, events)):
                await send({"type": "http.response.body", "body": body, "more_body": True})

        try:
            await write(self.opening())
            async for piece in self._pieces():
                await write(self.delta(piece))
            last = b"".join(map(self.event, self.closing())) + self.end_of_stream
        except Error as error:
            last = self.event(error_body(path, error))
        await send({"type": "http.response.body", "body": last})

    async def _pieces(self) -> AsyncIterator[Piece]:
        async for piece in self.generation.pieces(self.job):
            self.call_count += len(piece.tool_calls)
            yield piece
