"""`mlx-run alias`: a name of the user's own for a model."""

import re
from typing import Annotated

from typer import Argument, Option

from mlx_run.app.cli.options import OptionalModelArgument
from mlx_run.app.console.output import notice, print_table
from mlx_run.app.library.aliases import Alias, aliases, set_alias
from mlx_run.app.library.catalog import catalog_model
from mlx_run.errors import InputError


def alias(
    name: Annotated[str | None, Argument(metavar="NAME", help="Letters, digits, dots, dashes and underscores.")] = None,
    model: OptionalModelArgument = None,
    draft_model: Annotated[
        str | None, Option("--draft-model", metavar="MODEL", help="A small model to draft with, whenever NAME runs.")
    ] = None,
) -> None:
    """Name a model, or list the names.

    Any model on this machine can have one, a loose file or a converted folder too. `mlx-run rm NAME` removes the name.
    """
    if name is None:
        rows = [[each, model, draft or "-"] for each, (model, draft) in aliases().items()]
        if rows:
            print_table([["NAME", "MODEL", "DRAFT MODEL"], *rows])
        else:
            notice("There are no aliases yet: `mlx-run alias NAME MODEL` makes one.")
        return
    if model is None:
        raise InputError(f"Say which model {name} should name: `mlx-run alias {name} MODEL`.")
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise InputError(f"{name!r:.70} cannot be a name: use up to 64 letters, digits, dots, dashes and underscores.")
    if catalog_model(name):
        raise InputError(f"{name} is already a short name, and a name means one model: choose another.")
    set_alias(name, Alias(_lasting(model), draft_model and _lasting(draft_model)))
    notice(f"`mlx-run -m {name}` now runs it.")


def _lasting(model: str) -> str:
    """A way to name it that means the same from any folder, and whatever becomes of other aliases."""
    from mlx_run.app.library.resolve import local_path, resolve
    from mlx_run.app.library.summary import summarise

    found = resolve(model, download=False)
    summarise(found)
    if local_path(model):
        return str(found.path)
    return aliases()[found.name].model if found.name in aliases() else found.name
