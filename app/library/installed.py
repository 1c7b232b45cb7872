"""The models on this machine, with what each is and whether it fits."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_run.app.library.files import code_stamp, files_stamp, read_object
from mlx_run.app.library.resolve import ResolvedModel, gone_alias
from mlx_run.app.library.stores import ALIAS, HUB, StoredModel, stored_models
from mlx_run.app.system.memory import memory_limit
from mlx_run.errors import Error
from mlx_run.home import home, write_whole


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
    takes_tools: bool = False
    reasons: bool = False
    default_context: int = 0
    problem: str | None = None
    """Why it cannot run, whatever the memory."""


def installed() -> list[InstalledModel]:
    return sorted(describe(stored_models()), key=lambda model: model.name.casefold())


def describe(models: Sequence[StoredModel]) -> list[InstalledModel]:
    """A header is read once, and what it says is kept until its files, mlx-run or a race's result change."""
    cache = home() / "model-summaries.json"
    code = [code_stamp(), *files_stamp(home() / "races")]
    kept = read_object(cache)
    known: dict[str, Any] = kept.get("models", {}) if kept.get("code") == code else {}
    fresh: dict[str, Any] = {}
    limit = memory_limit()
    described = []
    for model in models:
        if model.whole:
            key = str(model.manifest or model.path)
            stamp = files_stamp(model.path) + (files_stamp(model.manifest) if model.manifest else [])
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
    names = ("family", "quantisation", "needed_bytes", "chats", "takes_tools", "reasons", "default_context")
    return {name: getattr(summary, name) for name in names}
