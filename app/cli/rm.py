"""`mlx-run rm`: remove a downloaded model, or an alias."""

import shlex
from typing import Annotated

from typer import Option, confirm

from mlx_run.app.cli.options import ModelArgument
from mlx_run.app.console.output import has_keyboard, notice, printable
from mlx_run.errors import InputError, ModelNotFoundError


def rm(model: ModelArgument, yes: Annotated[bool, Option("-y", "--yes", help="Do not ask.")] = False) -> None:
    """Remove a model from the Hugging Face cache, or an alias.

    Removing an alias leaves its model. Other programs' models are theirs to remove.
    """
    from mlx_run.app.library.aliases import set_alias
    from mlx_run.app.library.removal import plan_removal
    from mlx_run.app.library.resolve import local_path
    from mlx_run.app.library.stores import ALIAS, LM_STUDIO, OLLAMA, find_stored
    from mlx_run.app.system.memory import format_bytes

    stored = find_stored(model)
    if not stored and local_path(model):
        raise InputError(f"{model} is a path of your own, which mlx-run leaves alone: delete it as any other file.")
    if not stored:
        raise ModelNotFoundError(f"No model here is called '{model}': `mlx-run models` lists them.")
    if stored.source == OLLAMA:
        raise InputError(f"{stored.name} is Ollama's: `ollama rm {shlex.quote(stored.name.removeprefix('ollama:'))}`.")
    if stored.source == LM_STUDIO:
        raise InputError(f"{stored.name} is LM Studio's: delete it there, under My Models. It is at {stored.path}")
    if stored.source == ALIAS:
        set_alias(stored.name, None)
        notice(f"Removed the alias {stored.name}. Its model stays.")
        return

    removal = plan_removal(stored)
    size = format_bytes(removal.expected_freed_size)
    if not (yes or has_keyboard()):
        raise InputError(f"There is no terminal to ask on: add --yes to remove {stored.name} and free {size}.")
    if yes or confirm(printable(f"Remove {stored.name} and free {size}?"), err=True):
        removal.execute()
        notice(f"Removed {stored.name}.")
