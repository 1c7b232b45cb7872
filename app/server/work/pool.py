"""The models that the server has loaded, and the names that requests may use for them."""

import math
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_run.app.api.loading import load
from mlx_run.app.api.model import Model
from mlx_run.app.cluster import launched
from mlx_run.app.library.aliases import Alias, aliases
from mlx_run.app.library.files import files_stamp
from mlx_run.app.library.installed import InstalledModel, describe, installed
from mlx_run.app.library.resolve import ResolvedModel, resolve
from mlx_run.app.library.stores import StoredModel, find_stored
from mlx_run.app.server.work.settings import KEEPER, ServerSettings
from mlx_run.errors import Error, MemoryLimitError, ModelNotFoundError
from mlx_run.progress import Progress

PATH_LIKE = re.compile(r"^\s*[/.~]|\.\./|\\|\0|://|\.(gguf|safetensors|bin)\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class Target(ResolvedModel):
    """A model on this machine. Two names for the same files are the same target."""

    keywords: tuple[tuple[str, Any], ...] = ()
    """How to load it, where that is not the server's choice."""

    @property
    def files(self) -> tuple[object, ...]:
        return os.path.realpath(self.path), self.manifest

    def stamp(self) -> list[int]:
        return files_stamp(self.path) + (files_stamp(self.manifest) if self.manifest else [])

    def without_paths(self, message: str) -> str:
        """Clients are not told where files are."""
        for path in (self.path, self.path.resolve()):
            message = message.replace(str(path), self.name)
            if path.parent.name:
                message = message.replace(f"{path.parent}{os.sep}", "").replace(str(path.parent), "its folder")
        return message


@dataclass
class _Held:
    model: Model
    stamp: list[int]
    """Of its files when they were read."""
    idle_seconds: float
    last_used: float = field(default_factory=time.monotonic)

    @property
    def seconds_left(self) -> float:
        return max(self.last_used + self.idle_seconds - time.monotonic(), 0)


class ModelPool:
    """The methods down to `dismiss` are for any thread. The rest are the worker's."""

    def __init__(self, settings: ServerSettings) -> None:
        self.main: Target | None = None
        """The model that the server was started with."""
        self._settings = settings
        self.pinned = launched()  # the other ranks hold the rest of the main model, and can load no other
        self._idle_seconds = math.inf if self.pinned else settings.idle_seconds or math.inf
        self._models: dict[Target, _Held] = {}
        self._found: dict[str, tuple[Target, dict[str, Alias]]] = {}
        """What each name led to, and under which aliases."""
        self._blocked: tuple[Target, set[Target]] | None = None

    def loaded(self) -> list[str]:
        return [target.name for target in list(self._models)]

    def served(self, found: list[InstalledModel] | None = None) -> list[InstalledModel]:
        """Every model that a request can name, with the context that it gets. `found` saves reading the disk."""
        limit, models = self._settings.context, {}
        if main := self.main:
            [model] = describe([StoredModel(main.name, main.path, "", manifest=main.manifest)])
            models[main.name] = replace(model, default_context=limit or model.default_context)
        for model in [] if self.pinned else installed() if found is None else found:
            if model.problem is None:
                context = min(model.default_context, limit or model.default_context)
                models.setdefault(model.name, replace(model, default_context=context))
        return list(models.values())

    def known(self, name: str | None) -> Target | None:
        """What a name leads to, if that is known without searching the disk."""
        if self.main and (not name or name == self.main.name):
            return self.main
        target, then = self._found.get((name or "").casefold(), (None, None))
        return target if target and self.has(target) and not self._has_changed(target) and then == aliases() else None

    def find(self, name: str | None, *, or_main: bool = False) -> Target:
        """Looks a client's name up among the installed models. It is never taken as a path or a download.

        `or_main` is for the APIs' clients, which send names of their own, such as gpt-4o.
        """
        if not name:
            return _default_target()
        then, model = aliases(), find_stored(name)
        if model is None and or_main and self.main and not PATH_LIKE.search(name):
            return self.main
        target = Target.of(model) if model else None
        if target is None or (self.pinned and target != self.main):
            raise ModelNotFoundError(
                f"This server has no model named {name[:200]!r}. GET /v1/models lists those that it has."
            )
        self._found[name.casefold()] = target, then
        return target

    def offer(self, wanted: Target, keywords: Mapping[str, Any], *, keep: bool) -> Target | None:
        """What would answer as `load(wanted, **keywords)` does, of the models that are loaded or may be."""
        candidates = [*list(self._models), *filter(None, [self.main])]
        if self._settings.role != KEEPER:
            with suppress(Error):
                candidates.append(self.find(wanted.name))
        elif keep:
            candidates.append(replace(wanted, keywords=tuple(keywords.items())))
        for target in candidates:
            has_draft = keywords["draft_model"] or wanted.draft_model in (None, target.draft_model)
            if target.files == wanted.files and has_draft and _suits(self._keywords(target), keywords):
                if self._has_changed(target):
                    self.dismiss([os.path.realpath(target.path)])
                    return None
                held = self._models.get(target)  # Ollama's num_ctx may have given it less than its keywords allow
                if not held or (keywords["context"] or 0) <= held.model.context_length:
                    return target
        return None

    def has(self, target: Target) -> bool:
        return target in self._models

    def listing(self, busy: set[Target]) -> list[dict[str, Any]]:
        def entry(target: Target, held: _Held) -> dict[str, Any]:
            seconds = held.idle_seconds if target in busy else held.seconds_left
            return {
                "name": target.name,
                "path": os.path.realpath(target.path),
                "memory_bytes": held.model.weight_bytes + held.model.cache_bytes,
                "busy": target in busy,
                "pinned": self.pinned,
                "seconds_left": None if seconds == math.inf else seconds,
            }

        return [entry(*each) for each in list(self._models.items())]

    def keep(self, target: Target, seconds: float) -> None:
        if seconds:
            self._models[target].idle_seconds = max(seconds, self._idle_seconds)

    def dismiss(self, paths: list[str]) -> None:
        """They are unloaded as soon as they are not busy."""
        for target, held in list(self._models.items()):
            if os.path.realpath(target.path) in paths and not self.pinned:
                held.idle_seconds = 0

    def load_main(self, progress: Progress) -> None:
        if self._settings.model is None and not self.pinned:
            return
        resolved = resolve(self._settings.model, progress=progress)
        if draft := self._settings.draft_model:  # by its path, as commands name theirs
            self._settings = replace(self._settings, draft_model=str(resolve(draft, progress=progress).path))
        self.main = Target(**vars(resolved))
        self._load(self.main, progress)

    def acquire(self, target: Target, busy: set[Target], progress: Progress) -> Model | None:
        """The model, loaded in place of others if need be; None while busy models hold the room that it needs."""
        if self._blocked == (target, busy):  # trying again before every pass would read the headers every time
            return None
        self._blocked = None
        if target != self.main and self._has_changed(target):  # the main model stays as the server was started with it
            if target in busy:
                return None
            self._unload(target)
        while target not in self._models:
            try:
                self._load(target, progress)
            except MemoryLimitError as error:
                if not self._models and target == self.main:
                    raise
                if not self._models:
                    raise MemoryLimitError(f"{error} Those options need `mlx-run serve -m`.") from None
                if not self.make_room(busy):
                    self._blocked = target, busy
                    return None
        return self.use(target)

    def use(self, target: Target) -> Model:
        self._models[target].last_used = time.monotonic()
        return self._models[target].model

    def make_room(self, busy: set[Target]) -> bool:
        """Unloads the least recently used model that is not busy, if there is one."""
        if idle := self._idle(busy):
            self._unload(min(idle, key=lambda target: idle[target].last_used))
        return bool(idle)

    def unload_idle(self, busy: set[Target]) -> None:
        for target, held in self._idle(busy).items():
            if not held.seconds_left:
                self._unload(target)

    def seconds_until_idle(self, busy: set[Target]) -> float | None:
        seconds = min((held.seconds_left for held in self._idle(busy).values()), default=math.inf)
        return None if seconds == math.inf else seconds

    def close(self) -> None:
        for target in list(self._models):
            self._unload(target)

    def _has_changed(self, target: Target) -> bool:
        held = self._models.get(target)
        return held is not None and held.stamp != target.stamp()

    def _idle(self, busy: set[Target]) -> dict[Target, _Held]:
        return {target: held for target, held in self._models.items() if target not in busy}

    def _keywords(self, target: Target) -> dict[str, Any]:
        keywords = self._settings.keywords()
        if target.keywords or target == self.main:
            return dict(target.keywords) or keywords
        return {name: keywords[name] for name in ("dtype", "context")}

    def _load(self, target: Target, progress: Progress) -> None:
        keywords, stamp = self._keywords(target), target.stamp()
        most = None if target.keywords or target == self.main else keywords.pop("context")
        model = load(target, **keywords, progress=progress)
        model.name, model.context_length = target.name, min(model.context_length, most or model.context_length)
        self._models[target] = _Held(model, stamp, self._idle_seconds)

    def _unload(self, target: Target) -> None:
        self._models.pop(target).model.close()


def _suits(ours: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """A smaller context only limits a reply. A draft model, or a skipped check of memory, does not change one."""
    context, same = ours.get("context"), [name for name in wanted if wanted[name] or name in ("dtype", "quantize")]
    is_roomy = not context or 0 < (wanted["context"] or 0) <= context
    return is_roomy and all(ours.get(name) == wanted[name] for name in same if name != "context")


def _default_target() -> Target:
    try:
        resolved = resolve(None, download=False)
    except Error:
        raise ModelNotFoundError(
            "The request names no model, and the default model is not on this machine. "
            "Name one from GET /v1/models, or run `mlx-run pull`."
        ) from None
    return Target(**vars(resolved))
