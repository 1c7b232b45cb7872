"""The user's settings: one small, versioned JSON file. Each setting is declared in the module that uses it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from mlx_run.errors import Error, InputError
from mlx_run.home import home, make_private, write_whole

_VERSION = 1

Value = TypeVar("Value")


@dataclass(frozen=True)
class Setting(Generic[Value]):
    key: str
    default: Value
    is_valid: Callable[[Any], bool]
    """For what the file holds, which the user may have edited. A null there is the default."""

    def get(self) -> Value:
        return self._in(_read())

    def set(self, value: Value) -> None:
        self.update(lambda _: value)

    def update(self, change: Callable[[Value], Value]) -> None:
        """Replace the value with `change(value)`, while other threads and processes wait."""
        from filelock import FileLock

        try:
            with FileLock(make_private(home()) / "settings.lock"):
                settings = _read()
                settings |= {"version": _VERSION, self.key: change(self._in(settings))}
                write_whole(_path(), json.dumps(settings, indent=2).encode())
        except OSError as error:
            raise Error(f"Cannot write {_path()}: {error.strerror}.") from error

    def _in(self, settings: dict[str, Any]) -> Value:
        value: Value | None = settings.get(self.key)
        if value is not None and not self.is_valid(value):
            raise InputError(f'{_path()} does not hold a valid "{self.key}": mend it or delete it.')
        return self.default if value is None else value


_DEFAULT_MODEL: Setting[str | None] = Setting("default_model", None, lambda value: isinstance(value, str))
default_model, set_default_model = _DEFAULT_MODEL.get, _DEFAULT_MODEL.set


def _path() -> Path:
    return home() / "settings.json"


def _read() -> dict[str, Any]:
    try:
        settings = json.loads(_path().read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {_path()}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{_path()} is not valid JSON ({error}): mend it or delete it.") from error
    if not isinstance(settings, dict):
        raise InputError(f"{_path()} does not hold mlx-run's settings: mend it or delete it.")
    if settings.get("version", _VERSION) != _VERSION:
        raise InputError(f"{_path()} is from a newer mlx-run: upgrade, or delete the file.")
    return settings
