"""A mistyped command would be taken for a prompt, and might start a download."""

import shlex
from collections.abc import Sequence

from mlx_run.app.cli import COMMANDS

_HABITS = {"help": "--help", "version": "--version", "list": "models", "ls": "models", "run": "chat -m MODEL"}
_MODEL_HABITS = {"run": "-m", "show": "inspect"}


def meant(arguments: Sequence[str]) -> str | None:
    """The arguments that were probably meant, if these look like a slip."""
    word, *rest = arguments
    if word in _MODEL_HABITS and rest and _is_model(rest[0]):
        return f"{_MODEL_HABITS[word]} {shlex.join(rest)}"
    if not rest and _is_model(word):
        return f"-m {shlex.quote(word)}"
    if word.isalpha() and word.islower() and len(rest) <= 1:
        from difflib import get_close_matches

        return _HABITS.get(word) or next(iter(get_close_matches(word, COMMANDS, cutoff=0.8)), None)
    return None


def _is_model(word: str) -> bool:
    from mlx_run.app.library.catalog import catalog_model
    from mlx_run.app.library.stores import find_stored

    return " " not in word and bool(catalog_model(word) or find_stored(word))
