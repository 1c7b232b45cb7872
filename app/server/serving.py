"""Running the server: the calling thread becomes the worker, and HTTP gets a thread of its own."""

import errno
import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp

from mlx_run.app.cluster import launched
from mlx_run.app.server.application import create_app
from mlx_run.app.server.web.guards import check_exposure
from mlx_run.app.server.web.secret import page_address
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error, InputError
from mlx_run.progress import Progress, silent

WILDCARDS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class RunningServer:
    url: str
    page_url: str
    """Holds the page's secret."""
    worker: Worker
    """`worker.stop()` makes `serve` return."""


def serve(settings: ServerSettings, on_ready: Callable[[RunningServer], None], progress: Progress = silent) -> None:
    """Serves until stopped or interrupted. `on_ready` is called once the port answers healthy."""
    check_exposure(settings)
    if (settings.quantize or settings.force) and settings.model is None and not launched():
        raise InputError("-q and --force apply to the -m model alone: name one, or leave them out.")
    worker = Worker(settings)
    with closing(worker.pool):
        if launched():
            worker.pool.load_main(progress)  # ranks above 0 exit from here, and must never take the port
        with _listen(settings.host, settings.port) as listener, _http_thread(create_app(worker, settings), listener):
            if not launched():
                worker.pool.load_main(progress)
            host = WILDCARDS.get(settings.host, settings.host)
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            worker.run(lambda: on_ready(RunningServer(url, page_address(url), worker)))


def _listen(host: str, port: int) -> socket.socket:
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


@contextmanager
def _http_thread(app: ASGIApp, listener: socket.socket) -> Iterator[None]:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        ws="none",
        headers=[("server", "mlx-run")],
        timeout_keep_alive=75,  # longer than clients keep a connection, or one may close as it is reused
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
