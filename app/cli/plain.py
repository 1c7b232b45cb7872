"""Reading an ordinary `prompt` or `infill` line without typer, which keeps help, errors and every other line."""

import inspect
import os
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, get_args

from mlx_run.app.cli import COMMANDS
from mlx_run.app.cli.declared import Argument, Option
from mlx_run.app.cli.slips import meant
from mlx_run.app.console.output import has_keyboard

_NUMBERS = {int: r"-?[0-9]{1,15}", float: r"-?[0-9]{1,15}(\.[0-9]{1,15})?"}
_UNDERSTOOD = {"help", "metavar", "autocompletion", "min"}


def plain_call(arguments: list[str]) -> Callable[[], None] | None:
    """What typer would call. None if there is any doubt."""
    if not arguments or "_MLX_RUN_COMPLETE" in os.environ:
        return None
    is_named = arguments[0] in COMMANDS
    name, words = (arguments[0], arguments[1:]) if is_named else ("prompt", arguments)
    if name not in ("prompt", "infill"):
        return None
    command = getattr(import_module(f"mlx_run.app.cli.{name}"), name)
    try:
        values, texts = _read(command, words)
    except (ValueError, KeyError, StopIteration):
        return None
    if not is_named:
        is_slip = bool(texts) and has_keyboard() and meant(arguments)
        if is_slip or (texts[0] in COMMANDS if texts else has_keyboard()):  # It may name a command, or start a chat.
            return None
    return partial(command, **values)


def _read(command: Callable[..., None], words: list[str]) -> tuple[dict[str, Any], list[str]]:
    values: dict[str, Any] = {}
    flags: dict[str, tuple[str, Any, Option]] = {}
    texts, text_name = [], None
    for name, parameter in inspect.signature(command).parameters.items():
        kind, declared = get_args(parameter.annotation)
        if not isinstance(declared, Option) or declared.settings.keys() - _UNDERSTOOD:
            raise ValueError(name)
        values[name] = parameter.default
        text_name = name if isinstance(declared, Argument) else text_name
        flags |= dict.fromkeys(
            declared.flags, (name, get_args(kind)[0] if type(None) in get_args(kind) else kind, declared)
        )
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("-"):
            texts.append(word)
            continue
        name, kind, declared = flags[word]
        if kind == list[str]:
            values[name] = [*(values[name] or ()), next(remaining)]
        else:
            values[name] = kind is bool or _value(next(remaining), kind, declared.settings.get("min"))
    if texts:
        if text_name is None:
            raise ValueError(texts)
        values[text_name] = texts
    return values, texts


def _value(word: str, kind: Any, least: float | None) -> Any:
    if kind is str or word in get_args(kind):
        return word
    if not re.fullmatch(_NUMBERS[kind], word) or (least is not None and kind(word) < least):
        raise ValueError(word)
    return kind(word)
