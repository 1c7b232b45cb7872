"""`mlx-run serve`."""

import logging
import select
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlx_run.app.cli.options import Loading, Sampling, with_groups
from mlx_run.app.console.output import notice, printable, progress_bar
from mlx_run.app.server.work.settings import ServerSettings

if TYPE_CHECKING:
    from mlx_run.app.server.serving import RunningServer

DAY = 24 * 60 * 60


@with_groups
def serve(
    *,
    loading: Loading,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback needs an API key.")
    ] = ServerSettings.host,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = ServerSettings.port,
    api_key: Annotated[
        str | None, Option(envvar="MLX_RUN_API_KEY", metavar="KEY", help="What API clients must present.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Let this web page use the APIs. May be repeated.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Also answer to this host name. May be repeated.")
    ] = None,
    parallel: Annotated[int, Option(min=1, metavar="N", help="Requests answered at once.")] = ServerSettings.parallel,
    queue: Annotated[int, Option(min=0, metavar="N", help="Requests that may wait.")] = ServerSettings.queue,
    idle: Annotated[
        int, Option(min=0, max=365 * DAY, metavar="SECONDS", help="Unload a model unused for so long. 0: never.")
    ] = int(ServerSettings.idle_seconds),
    sampling: Sampling,
) -> None:
    """Serve the chat page and the HTTP APIs.

    They are OpenAI's, Anthropic's and llama.cpp's /infill. Sampling options are the APIs' defaults.
    """
    from mlx_run.app.server import serving
    from mlx_run.app.server.web.log import log
    from mlx_run.app.system.signals import exiting_on_signals

    settings = ServerSettings(
        loading.ref,
        host,
        port,
        api_key,
        **loading.keywords(),
        parallel=parallel,
        queue=queue,
        idle_seconds=idle,
        sampling=sampling.options(),
        origins=allow_origin or (),
        hosts=allow_host or (),
    )
    log.setLevel(logging.INFO)
    log.addHandler(_Lines())
    with exiting_on_signals(0), progress_bar() as progress:
        serving.serve(settings, _announce, progress)


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            if select.select([], [sys.stderr], [], 0)[1]:  # A pipe that nobody reads must not stop the server.
                notice(f"{time.strftime('%H:%M:%S')} {record.getMessage()}")


def _announce(server: "RunningServer") -> None:
    main = server.worker.pool.main
    notice(f"Serving {main.name if main else 'the models on this machine'}. Ctrl-C stops the server.")
    print(printable(f"API:  {server.url}/v1\nChat: {server.page_url}"), flush=True)
