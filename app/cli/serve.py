"""`mlx-run serve`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlx_run.app.cli.options import Loading, with_groups
from mlx_run.app.console.output import notice, printable, progress_bar
from mlx_run.app.server.work.settings import ServerSettings

if TYPE_CHECKING:
    from mlx_run.app.server.serving import RunningServer

DAY = 24 * 60 * 60


@with_groups
def serve(
    loading: Loading,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback needs an API key.")
    ] = ServerSettings.host,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = ServerSettings.port,
    api_key: Annotated[
        str | None, Option(envvar="MLX_RUN_API_KEY", metavar="KEY", help="What API clients must present.")
    ] = None,
    parallel: Annotated[int, Option(min=1, metavar="N", help="Requests answered at once.")] = ServerSettings.parallel,
    queue: Annotated[int, Option(min=0, metavar="N", help="Requests that may wait.")] = ServerSettings.queue,
    idle: Annotated[
        int, Option(min=0, max=365 * DAY, metavar="SECONDS", help="Unload a model unused for so long. 0: never.")
    ] = int(ServerSettings.idle_seconds),
) -> None:
    """Serve the chat page and the HTTP APIs.

    They are OpenAI's, Anthropic's and llama.cpp's /infill.
    """
    from mlx_run.app.server import serving

    settings = ServerSettings(
        loading.ref, host, port, api_key, **loading.keywords(), parallel=parallel, queue=queue, idle_seconds=idle
    )
    serving.end_on_signals()
    with progress_bar() as progress:
        serving.serve(settings, _announce, progress)


def _announce(server: "RunningServer") -> None:
    main = server.worker.pool.main
    notice(f"Serving {main.name if main else 'the models on this machine'}. Ctrl-C stops the server.")
    print(printable(f"API:  {server.url}/v1\nChat: {server.page_url}"), flush=True)
