"""`mlx-run pull`: fetch a model without running it."""

from typing import Annotated

from typer import Argument

from mlx_run.app.cli.options import complete_model
from mlx_run.app.console.output import notice, printable, progress_bar
from mlx_run.errors import InputError

_MODEL = "A short name, owner/repo[:Q4_K_M] or its address."


def pull(model: Annotated[str, Argument(metavar="MODEL", help=_MODEL, autocompletion=complete_model)]) -> None:
    """Download a model, or update it.

    A download that was stopped resumes. Prints the name that the model runs by.
    """
    from mlx_run.app.library import download
    from mlx_run.app.library.catalog import catalog_model
    from mlx_run.app.library.installed import describe
    from mlx_run.app.library.resolve import downloadable, local_path
    from mlx_run.app.library.stores import HUB, find_stored, hub_reference
    from mlx_run.app.system.memory import format_bytes, memory_limit

    if local_path(model) and not hub_reference(model):
        raise InputError(f"{model} is a path, so there is nothing to fetch: run it with `mlx-run -m {model}`.")
    stored = find_stored(model)
    if stored and stored.whole and stored.source != HUB:
        notice(f"It is already on this machine ({stored.source}), and runs from there.")
    else:
        with progress_bar(model) as progress:
            stored = download.pull(downloadable(model), progress=progress)
    print(printable(stored.name), flush=True)

    [facts] = describe([stored])
    if facts.problem:
        notice(f"It cannot run: {facts.problem}")
    elif not facts.fits:
        notice(f"It needs {format_bytes(facts.needed_bytes)}, and this machine has {format_bytes(memory_limit())}.")
    else:
        notice(f"Ready: `mlx-run -m {model if catalog_model(model) else stored.name}` starts a chat.")
