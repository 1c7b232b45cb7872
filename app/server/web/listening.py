"""The port, and the thread that speaks HTTP on it."""

import asyncio
import errno
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from mlx_run.errors import Error

STALL_SECONDS = 30.0
"""How long a client may leave unread what we have for it."""
GRACE_SECONDS = 1.0
"""How long clients get to hear that the server is stopping."""


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Error(f"Port {port} is in use. Stop what listens there, or pick another with --port.") from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "No such host"
        raise Error(f"Cannot listen on {host!r}, port {port}: {cause}. Check --host and --port.") from None
    # Connections inherit this, and asyncio sets it only on sockets of its own making.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Connection(H11Protocol):
    """Hangs up on a client that will not let go. To the request's handler, that is a client that has left."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        transport.set_write_buffer_limits(0)  # so that even a reply's last bytes cannot wait for ever
        super().connection_made(transport)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._deadline = self.loop.call_later(STALL_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._deadline.cancel()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(GRACE_SECONDS, self.transport.abort)


@contextmanager
def http_thread(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        http=_Connection,
        loop="asyncio",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        ws="none",
        headers=[("server", "mlx-run")],
        timeout_keep_alive=75,  # longer than clients keep a connection, or one may close as it is reused
        timeout_graceful_shutdown=10,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
