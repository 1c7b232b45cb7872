"""The user's settings: one small, versioned JSON file."""

import json
from pathlib import Path
from typing import Any

from mlx_run.errors import InputError
from mlx_run.home import home, write_whole

_VERSION = 1


def default_model() -> str | None:
    ref: str | None = _read().get("default_model")
    return ref


def set_default_model(ref: str | None) -> None:
    """None goes back to the starter."""
    write_whole(_path(), json.dumps({**_read(), "version": _VERSION, "default_model": ref}, indent=2).encode())


def _path() -> Path:
    return home() / "settings.json"


def _read() -> dict[str, Any]:
    try:
        settings = json.loads(_path().read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {_path()}: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{_path()} is not valid JSON ({error}): mend it or delete it.") from error
    if not isinstance(settings, dict) or not isinstance(settings.get("default_model"), str | None):
        raise InputError(f"{_path()} does not hold mlx-run's settings: mend it or delete it.")
    if settings.get("version", _VERSION) != _VERSION:
        raise InputError(f"{_path()} is from a newer mlx-run: upgrade, or delete the file.")
    return settings
