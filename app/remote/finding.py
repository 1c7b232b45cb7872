"""Finding the server that can answer a command, and what the servers hold."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_run.app.library.resolve import ResolvedModel
from mlx_run.app.remote.model import AnyModel, RemoteModel, RemoteStream
from mlx_run.app.remote.sockets import Json, Link, ask_all, build, folder
from mlx_run.errors import Error
from mlx_run.home import home, make_private
from mlx_run.progress import Progress

if TYPE_CHECKING:
    from mlx_run.app.api.model import Model


def shared_model(
    found: ResolvedModel, keywords: Json, keep_seconds: float, start_keeper: Callable[[], Path], progress: Progress
) -> AnyModel:
    """As `load(found, **keywords)`, unless a server can answer. With `keep_seconds`, one is started if need be."""

    def load_here(progress: Progress) -> "Model":
        from mlx_run.app.api.loading import load

        return load(found, **keywords, progress=progress)

    def find() -> Link | None:
        sent = keywords | {"draft_model": keywords["draft_model"] and keywords["draft_model"].path}
        wish = {"ask": "use", "build": build(), "model": vars(found), "keywords": sent, "keep": keep_seconds}
        return _best(wish) or (_new_keeper(wish, start_keeper) if keep_seconds else None)

    if (keep_seconds or folder().is_dir()) and (link := find()):
        # If the server cannot load it, loading here either works or gives the error in its usual words.
        with suppress(OSError, Error), RemoteStream(link, {}, progress) as described:
            return RemoteModel(found, described.opening, find, load_here)
    return load_here(progress)


def loaded() -> list[Json]:
    """Each model that a server holds."""
    return _gathered({"ask": "list"})


def unload(paths: list[str]) -> list[Json]:
    """The models at these paths, after each has gone or been told to go when its replies end."""
    return _gathered({"ask": "unload", "paths": paths})


def _gathered(message: Json) -> list[Json]:
    models = []
    for link, answer in ask_all(message):
        link.close()
        models += answer["models"]
    return models


def _best(wish: Json) -> Link | None:
    """One that has the model loaded, else one that would load it."""
    offers = sorted(ask_all(wish), key=lambda offer: (offer[1]["can"], offer[1]["has"]))
    best = offers.pop()[0] if offers and offers[-1][1]["can"] else None
    for link, _ in offers:
        link.close()
    return best


def _new_keeper(wish: Json, start: Callable[[], Path]) -> Link | None:
    from filelock import FileLock

    with FileLock(make_private(home()) / "keep.lock"):  # Commands that start together share one.
        if link := _best(wish):
            return link
        link = Link(start())
        try:
            link.ask(wish, patient=True)
        except OSError:
            link.close()
            raise Error(f"The process for --keep could not start: {home() / 'keep.log'} says why.") from None
        return link
