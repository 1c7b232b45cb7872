"""Answering the user's own commands over the private socket. `app.remote` is the other end."""

import asyncio
import copy
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from mlx_run.app.api.model import Model
from mlx_run.app.engine.stream import Stream
from mlx_run.app.exchange.options import SETTINGS, checked_context
from mlx_run.app.remote.sockets import Json, build, encoded
from mlx_run.app.server.work.errors import UnavailableError
from mlx_run.app.server.work.pool import Target
from mlx_run.app.server.work.ticket import Ticket
from mlx_run.app.server.work.worker import Worker
from mlx_run.app.system.memory import peak_memory
from mlx_run.errors import Error

MAX_LINE_BYTES = 2**28
UNLOAD_SECONDS = 1.0
METHODS = ("stream", "stream_chat", "stream_infill")


class Commands:
    def __init__(self, worker: Worker) -> None:
        self.connections = 0
        self._worker, self._build = worker, build()

    @contextmanager
    def answering(self, listener: socket.socket, path: Path) -> Iterator[None]:
        """On a thread of its own. Commands that come before the worker runs wait for it."""
        loop, stopping = asyncio.new_event_loop(), asyncio.Event()

        async def serve() -> None:
            server = await asyncio.start_unix_server(self._connection, sock=listener, limit=MAX_LINE_BYTES)
            await stopping.wait()
            server.close()
            if telling := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(telling, timeout=UNLOAD_SECONDS)

        def run() -> None:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(serve())

        thread = threading.Thread(target=run, name="commands", daemon=True)
        thread.start()
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            loop.call_soon_threadsafe(stopping.set)
            thread.join()

    async def _connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        try:
            match json.loads(await reader.readuntil()):
                case {"ask": "use"} as wish:
                    await self._use(wish, reader, writer)
                case {"ask": "unload", "paths": paths}:
                    writer.write(encoded({"models": await self._unload(paths)}))
                case _:
                    writer.write(encoded({"models": self._listing()}))
        except (OSError, EOFError, asyncio.CancelledError):
            pass  # The command has left, or the server is leaving.
        finally:
            self.connections -= 1
            writer.close()

    def _listing(self) -> list[Json]:
        holder = {"holder": self._worker.settings.role, "pid": os.getpid()}
        return [entry | holder for entry in self._worker.pool.listing(self._worker.wanted())]

    async def _unload(self, paths: list[str]) -> list[Json]:
        def named() -> list[Json]:
            return [entry for entry in self._listing() if entry["path"] in paths]

        before, deadline = named(), time.monotonic() + UNLOAD_SECONDS
        self._worker.pool.dismiss(paths)
        self._worker.wake()
        while named() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        staying = {entry["path"] for entry in named()}
        return [entry | {"gone": entry["path"] not in staying} for entry in before]

    async def _use(self, wish: Json, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pool, target = self._worker.pool, None
        if wish["build"] == self._build:
            paths = {key: Path(wish["model"][key]) for key in ("path", "manifest") if wish["model"][key]}
            target = pool.offer(Target(**wish["model"] | paths), wish["keywords"], keep=bool(wish["keep"]))
            self._worker.wake()
        writer.write(encoded({"can": bool(target), "has": bool(target and pool.has(target))}))
        if target is None:
            return
        call, loop = json.loads(await reader.readuntil()), asyncio.get_running_loop()
        facts: Json = {}

        def tell(message: Json) -> None:
            if not writer.is_closing():
                writer.write(encoded(message))

        def progress(*figures: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(tell, {"progress": figures})

        def work(shared: Model) -> Stream | None:
            pool.keep(target, wish["keep"])
            model = copy.copy(shared)  # the same weights, under the command's own name and context
            model.name = wish["model"]["name"]
            model.context_length = checked_context(wish["keywords"]["context"], shared.context_length, model.name)
            if call.get("method") in METHODS:
                stream: Stream = getattr(model, call["method"])(
                    *call["arguments"], progress=progress, **call["options"]
                )
                return stream
            defaults = {name: getattr(model.defaults, name) for name in SETTINGS}
            facts.update(context_length=model.context_length, defaults=defaults)
            return None

        try:
            with self._worker.submit(target, [work], progress=progress, is_own=True) as (ticket,):
                silence = asyncio.create_task(_cancel_on_silence(reader, ticket))
                with suppress(Error):
                    await ticket.wait_for_start()
                    tell({"reply": {"notices": ticket.reply.notices}, "stats": asdict(ticket.reply.stats), **facts})
                    async for piece in ticket:
                        said = {"text": piece.text, "reasoning": piece.reasoning, "tokens": piece.tokens}
                        tell({"piece": said, "stats": asdict(ticket.reply.stats)})
                if ticket.started or not isinstance(ticket.error, UnavailableError):
                    tell(_ending(ticket))
                silence.cancel()
        except UnavailableError:
            pass  # Hearing nothing, the command loads the model itself.


async def _cancel_on_silence(reader: asyncio.StreamReader, ticket: Ticket) -> None:
    with suppress(OSError):
        await reader.read()
    ticket.cancel()


def _ending(ticket: Ticket) -> Json:
    reply, error = ticket.reply, ticket.error
    whole = {name: getattr(reply, name) for name in ("text", "reasoning", "finish_reason", "stop_string", "notices")}
    return {
        "end": True,
        "reply": whole | {"peak_memory": peak_memory()},
        "stats": asdict(reply.stats),
        "error": error and {"kind": type(error).__name__, "message": str(error)},
    }
