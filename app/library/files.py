"""Reading other programs' folders, where whatever is absent or damaged is simply not a model."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlx_run.quant.files.names import part_names


def expand(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path's own raises for a name that is too long, or not permitted)


def distinct(folders: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(folder.resolve() for folder in folders if exists(folder)))


def children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def files_under(folder: Path) -> list[str]:
    """Relative paths. A link whose target is gone is not a file."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return sorted(path.relative_to(folder).as_posix() for path in paths if exists(path))


def read_stripped(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return ""


def read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def files_stamp(path: Path) -> list[int]:
    """Changes with a folder's files, or with a GGUF and the other parts beside it."""
    stamp = []
    for file in children(path) or map(path.with_name, part_names(path.name)):
        with suppress(OSError):
            status = file.stat()
            stamp += [status.st_size, status.st_ctime_ns]
    return stamp


def code_stamp() -> int:
    """Not the version number, which an install from git does not change."""
    newest = 0
    for layer in ("app", "archs", "quant"):
        for parent, folders, names in os.walk(Path(__file__).parents[2] / layer):
            folders[:] = set(folders) - {"__pycache__"}
            newest = max([newest, *(os.stat(f"{parent}/{name}").st_ctime_ns for name in names)])  # noqa: PTH116 (speed)
    return newest
