"""`mlx-run default`: the model that runs without -m."""

from typing import Annotated

from typer import Option

from mlx_run.app.cli.options import OptionalModelArgument
from mlx_run.app.cli.sharing import KEEP, checked_minutes
from mlx_run.app.console.output import notice, printable
from mlx_run.errors import InputError


def default(
    model: OptionalModelArgument = None,
    reset: Annotated[bool, Option("--reset", help="Go back to the starter.")] = False,
    keep: Annotated[
        float | None, Option(metavar="MINUTES", help="Leave models loaded, as if every command had this --keep.")
    ] = None,
) -> None:
    """Show or set the model that runs without -m."""
    from mlx_run.app.library.catalog import STARTER
    from mlx_run.app.system.settings import default_model, set_default_model

    if reset and model is not None:
        raise InputError("Give either a model or --reset, not both.")
    if keep is not None:
        KEEP.set(checked_minutes(keep))
    if minutes := KEEP.get():
        notice(f"A model stays loaded until it is unused for {minutes:g} min. `mlx-run default --keep 0` ends that.")
    if reset or model is not None:
        set_default_model(None if model is None else _checked(model))
    print(printable(default_model() or STARTER.ref))


def _checked(model: str) -> str:
    """The name to keep, which means the same from any folder. A model that is here must be able to run."""
    from mlx_run.app.library.resolve import downloadable, local_path
    from mlx_run.app.library.stores import find_stored
    from mlx_run.app.library.summary import summarise

    if path := local_path(model):
        summarise(path)
        return str(path)
    stored = find_stored(model)
    if stored and stored.whole:
        summarise(model)
    else:
        downloadable(model)
        notice(f"It will be fetched when it is first used, or now by `mlx-run pull {model}`.")
    return model
