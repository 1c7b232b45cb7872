"""The models on this machine, with what each is and whether it fits."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_run.app.library.files import children, read_object
from mlx_run.app.library.resolve import ResolvedModel, gone_alias
from mlx_run.app.library.stores import ALIAS, HUB, StoredModel, stored_models
from mlx_run.app.system.memory import memory_limit
from mlx_run.errors import Error
from mlx_run.home import home, write_whole
from mlx_run.quant.files.names import part_names


@dataclass(frozen=True)
class InstalledModel:
    name: str
    path: Path
    source: str
    family: str = ""
    quantisation: str = ""
    needed_bytes: int = 0
    """The repacked weights, and the cache of a short chat."""
    fits: bool = False
    chats: bool = True
    """False for a model that has no chat template."""
    problem: str | None = None
    """Why it cannot run, whatever the memory."""


def installed() -> list[InstalledModel]:
    return sorted(describe(stored_models()), key=lambda model: model.name.casefold())


def describe(models: Sequence[StoredModel]) -> list[InstalledModel]:
    """A header is read once, and what it says is kept until the model's files or mlx-run itself change."""
    cache = home() / "model-summaries.json"
    code = _code_stamp()
    kept = read_object(cache)
    known: dict[str, Any] = kept.get("models", {}) if kept.get("code") == code else {}
    fresh: dict[str, Any] = {}
    limit = memory_limit()
    described = []
    for model in models:
        if model.whole:
            key = str(model.manifest or model.path)
            stamp = _stamp(model.path) + (_stamp(model.manifest) if model.manifest else [])
            entry = known.get(key)
            if not entry or entry["stamp"] != stamp:
                entry = fresh[key] = {"stamp": stamp, "facts": _read_facts(model)}
            facts = entry["facts"]
        elif model.source == ALIAS:
            facts = {"problem": gone_alias(model.name)}
        else:
            remedy = f"`mlx-run pull {model.name}` finishes it" if model.source == HUB else "download it again"
            facts = {"problem": f"Some of its files are missing: {remedy}."}
        fits = "needed_bytes" in facts and facts["needed_bytes"] <= limit
        described.append(InstalledModel(model.name, model.path, model.source, fits=fits, **facts))
    if fresh:
        with suppress(OSError):
            write_whole(cache, json.dumps({"code": code, "models": known | fresh}).encode())
    return described


def _read_facts(model: StoredModel) -> dict[str, Any]:
    from mlx_run.app.library.summary import summarise

    try:
        summary = summarise(ResolvedModel.of(model))
    except Error as error:
        return {"problem": str(error)}
    return {name: getattr(summary, name) for name in ("family", "quantisation", "needed_bytes", "chats")}


def _stamp(path: Path) -> list[int]:
    """Changes with a folder's files, or with a GGUF and the other parts beside it."""
    stamp = []
    for file in children(path) or map(path.with_name, part_names(path.name)):
        with suppress(OSError):
            status = file.stat()
            stamp += [status.st_size, status.st_ctime_ns]
    return stamp


def _code_stamp() -> int:
    """Not the version number, which an install from git does not change."""
    package = Path(__file__).parents[2]
    files = (file for layer in ("app", "archs", "quant") for file in (package / layer).rglob("*.py"))
    return max(file.stat().st_ctime_ns for file in files)
