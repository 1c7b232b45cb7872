"""Running the server: the calling thread becomes the worker, and HTTP gets a thread of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from mlx_run.app.cluster import launched
from mlx_run.app.remote import sockets
from mlx_run.app.server.application import create_app
from mlx_run.app.server.commands import Commands
from mlx_run.app.server.web.guards import check_exposure
from mlx_run.app.server.web.listening import http_thread, listen
from mlx_run.app.server.web.log import log
from mlx_run.app.server.web.secret import page_address
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import InputError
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
    if (settings.quantize or settings.draft_model or settings.force) and settings.model is None and not launched():
        raise InputError("-q, --draft-model and --force apply to the -m model alone: name one, or leave them out.")
    worker = Worker(settings)
    with closing(worker.pool):
        if launched():
            worker.pool.load_main(progress)  # ranks above 0 exit from here, and must never take the port
        with (
            listen(settings.host, settings.port) as listener,
            _answering_commands(worker),
            http_thread(create_app(worker), listener),
        ):
            if not launched():
                worker.pool.load_main(progress)
            host = WILDCARDS.get(settings.host, settings.host)
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            worker.run(lambda: on_ready(RunningServer(url, page_address(url), worker)))


@contextmanager
def _answering_commands(worker: Worker) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(Commands(worker).answering(*sockets.listen()))
        except OSError as error:
            log.warning("Commands will load their own models. %s: %s.", sockets.folder(), error.strerror)
        yield
