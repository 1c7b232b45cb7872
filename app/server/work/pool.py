"""The models that the server has loaded, and the names that requests may use for them."""

import os
import time

from mlx_run.app.api.loading import load
from mlx_run.app.api.model import Model
from mlx_run.app.cluster import launched
from mlx_run.app.library.installed import InstalledModel, installed
from mlx_run.app.library.resolve import ResolvedModel, resolve
from mlx_run.app.library.stores import find_stored
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.errors import Error, MemoryLimitError, ModelNotFoundError
from mlx_run.progress import Progress


class Target(ResolvedModel):
    """A model on this machine. Two names for the same files are the same target."""

    def without_paths(self, message: str) -> str:
        """Clients are not told where files are."""
        for path in (self.path, self.path.resolve()):
            message = message.replace(str(path), self.name)
            if path.parent.name:
                message = message.replace(f"{path.parent}{os.sep}", "").replace(str(path.parent), "its folder")
        return message


class ModelPool:
    """`known`, `find`, `names` and `loaded` are for any thread. The rest is the worker's."""

    def __init__(self, settings: ServerSettings) -> None:
        self.main: Target | None = None
        """The model that the server was started with."""
        self._settings = settings
        self._pinned = launched()  # the other ranks hold the rest of the main model, and can load no other
        self._models: dict[Target, Model] = {}
        self._last_used: dict[Target, float] = {}
        self._found: dict[str, Target] = {}
        self._blocked: tuple[Target, set[Target]] | None = None

    def loaded(self) -> list[str]:
        return [target.name for target in list(self._models)]

    def names(self, models: list[InstalledModel] | None = None) -> list[str]:
        """Every name that a request can use. Reads the disk, unless given the installed models."""
        found = [] if self._pinned else installed() if models is None else models
        others = [model.name for model in found if model.problem is None]
        return list(dict.fromkeys([self.main.name, *others] if self.main else others))

    def known(self, name: str | None) -> Target | None:
        """What a name leads to, if that is known without reading the disk."""
        if self.main and (not name or name == self.main.name):
            return self.main
        target = self._found.get((name or "").casefold())
        return target if target in self._models else None

    def find(self, name: str | None) -> Target:
        """Looks a client's name up among the installed models. It is never taken as a path or a download."""
        if not name:
            return _default_target()
        model = find_stored(name)
        target = Target.of(model) if model else None
        if target is None or (self._pinned and target != self.main):
            raise ModelNotFoundError(
                f"This server has no model named {name[:200]!r}. GET /v1/models lists those that it has."
            )
        self._found[name.casefold()] = target
        return target

    def load_main(self, progress: Progress) -> None:
        if self._settings.model is None and not self._pinned:
            return
        resolved = resolve(self._settings.model, progress=progress)
        self.main = Target(**vars(resolved))
        self._load(self.main, progress)

    def acquire(self, target: Target, busy: set[Target], progress: Progress) -> Model | None:
        """The model, loaded in place of others if need be; None while busy models hold the room that it needs."""
        if self._blocked == (target, busy):  # trying again before every pass would read the headers every time
            return None
        self._blocked = None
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
        self._last_used[target] = time.monotonic()
        return self._models[target]

    def make_room(self, busy: set[Target]) -> bool:
        """Unloads the least recently used model that is not busy, if there is one."""
        idle = [target for target in self._models if target not in busy]
        if idle:
            self._unload(min(idle, key=self._last_used.__getitem__))
        return bool(idle)

    def unload_idle(self, busy: set[Target]) -> None:
        for target, seconds in self._seconds_left().items():
            if seconds == 0 and target not in busy:
                self._unload(target)

    def seconds_until_idle(self, busy: set[Target]) -> float | None:
        return min((seconds for target, seconds in self._seconds_left().items() if target not in busy), default=None)

    def close(self) -> None:
        while self._models:
            self._models.popitem()[1].close()

    def _seconds_left(self) -> dict[Target, float]:
        if self._pinned or not self._settings.idle_seconds:
            return {}
        oldest = time.monotonic() - self._settings.idle_seconds
        return {target: max(used - oldest, 0) for target, used in self._last_used.items()}

    def _load(self, target: Target, progress: Progress) -> None:
        settings = self._settings
        if target == self.main:
            model = load(
                target,
                settings.dtype,
                context=settings.context,
                quantize=settings.quantize,
                force=settings.force,
                progress=progress,
            )
        else:
            model = load(target, settings.dtype, progress=progress)
            model.context_length = min(model.context_length, settings.context or model.context_length)
        model.name = target.name
        self._models[target] = model
        self.use(target)

    def _unload(self, target: Target) -> None:
        del self._last_used[target]
        self._models.pop(target).close()


def _default_target() -> Target:
    try:
        resolved = resolve(None, download=False)
    except Error:
        raise ModelNotFoundError(
            "The request names no model, and the default model is not on this machine. "
            "Name one from GET /v1/models, or run `mlx-run pull`."
        ) from None
    return Target(**vars(resolved))
