"""The routes behind the model picker: what is here, what could be, and one download at a time."""

import asyncio
import logging
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from mlx_run.app.library.catalog import CATALOG, STARTER, CatalogModel, catalog_model, suggestion
from mlx_run.app.library.installed import InstalledModel, installed
from mlx_run.app.library.resolve import resolve
from mlx_run.app.library.stores import ALIAS, OLLAMA, find_stored
from mlx_run.app.server.web.bodies import Body, read_body
from mlx_run.app.server.work.errors import InternalError
from mlx_run.app.server.work.pool import ModelPool
from mlx_run.app.system.memory import format_bytes, memory_limit
from mlx_run.errors import Error, InputError

log = logging.getLogger(__name__)


class Wanted(Body):
    name: str


class _CancelledError(Exception):
    pass


class Download:
    """Runs on a daemon thread, so that it neither needs the page nor holds up an exit. A later one resumes it."""

    def __init__(self, model: CatalogModel) -> None:
        self.cancelled = False
        self.view: dict[str, Any] = {"name": model.name, "running": True, "share": 0, "amount": "Connecting…"}
        threading.Thread(target=self._run, args=(model,), name="download", daemon=True).start()

    def _run(self, model: CatalogModel) -> None:
        outcome: dict[str, Any] = {}
        try:
            outcome = {"installed_as": resolve(model.ref, progress=self._note_progress).name}
        except _CancelledError:
            pass
        except Error as error:
            outcome = {"error": str(error).replace("run the command again", "try again")}
        except Exception:
            log.exception("A download failed")
            outcome = {"error": str(InternalError())}
        self.view = {"name": model.name, "running": False, **outcome}

    def _note_progress(self, stage: str, done: int, total: int) -> None:
        if self.cancelled:
            raise _CancelledError
        self.view = self.view | {
            "share": done / (total or 1),
            "amount": f"{format_bytes(done)} of {format_bytes(total)}",
        }


def _fit(needed_bytes: int, fits: bool) -> str:
    return f"fits, using {format_bytes(needed_bytes)}" if fits else f"needs {format_bytes(needed_bytes)}"


def _identity(model: InstalledModel) -> str | Path:
    """Links give the same files several names. But Ollama's models share files, and an alias is the user's wish."""
    return model.name if model.source in (ALIAS, OLLAMA) else model.path.resolve()


def _installed_view(model: InstalledModel, is_loaded: bool) -> dict[str, Any]:
    fits = model.fits or is_loaded  # The memory that a loaded model holds may be counted as taken.
    detail = f"{model.source} · {model.quantisation} · {_fit(model.needed_bytes, fits)}"
    return {"name": model.name, "path": str(model.path), "detail": detail, "fits": fits, "problem": model.problem}


def _suggested_view(model: CatalogModel, limit: int) -> dict[str, Any]:
    title, _, purpose = model.description.partition(": ")
    fits = model.needed_bytes <= limit
    return {
        "name": model.name,
        "title": title,
        "description": purpose[:1].upper() + purpose[1:],
        "detail": f"{format_bytes(model.download_bytes)} download · {_fit(model.needed_bytes, fits)}",
        "fits": fits,
    }


def _suggested(here: list[Path]) -> list[dict[str, Any]]:
    """The best that fits comes first, then the quickest to get, then the rest that fit."""
    limit, best = memory_limit(), suggestion()
    files = {path.name for path in here if path.suffix == ".gguf"}  # Another program may have fetched the same one.
    missing = [model for model in CATALOG if model.chats and Path(model.ref).name not in files]
    missing = [model for model in missing if not ((stored := find_stored(model.ref)) and stored.whole)]
    missing.sort(key=lambda model: (model != best, model != STARTER, model.needed_bytes > limit))
    return [_suggested_view(model, limit) | {"first_run": model in (best, STARTER)} for model in missing]


def _default_name() -> str | None:
    with suppress(Error):
        return resolve(None, download=False).name
    return None


class Models:
    def __init__(self, pool: ModelPool) -> None:
        self._pool = pool
        self._download: Download | None = None

    async def index(self, request: Request) -> Response:
        return JSONResponse(await asyncio.to_thread(self._library))

    async def download(self, request: Request) -> Response:
        if request.method == "POST":
            self._start((await read_body(request, Wanted)).name)
        elif request.method == "DELETE" and self._download:
            # Forgotten at once: a stalled thread hears of it only when its read times out.
            self._download.cancelled, self._download = True, None
        return JSONResponse(self._download and self._download.view)

    def _start(self, name: str) -> None:
        if (model := catalog_model(name)) is None:
            raise InputError("The page downloads only the models that it suggests. `mlx-run pull` fetches any other.")
        if self._download and self._download.view["running"]:
            raise HTTPException(409, "Another model is downloading. Wait for it, or cancel it.")
        self._download = Download(model)

    def _library(self) -> dict[str, Any]:
        download = self._download and self._download.view  # First: if it has ended, the lists show its model.
        found = installed()
        main, loaded, usable = self._pool.main, self._pool.loaded(), {each.name for each in self._pool.served(found)}
        listed = [model for model in found if model.problem or (model.chats and model.name in usable)]
        suggested = _suggested([model.path for model in listed if not model.problem] + ([main.path] if main else []))
        begun = [stored.path for model in CATALOG if (stored := find_stored(model.ref)) and not stored.whole]
        models = {
            _identity(each): _installed_view(each, each.name in loaded) for each in listed if each.path not in begun
        }
        if main:  # The server's options, such as -q, may change what it needs.
            key = main.name if main.name in models else main.path.resolve()
            view = {"name": main.name, "path": str(main.path), "detail": "Loaded at the start"}
            models[key] = view | {"other_name": models.get(key, {}).get("name"), "fits": True, "problem": None}
        return {
            "installed": sorted(models.values(), key=lambda model: (bool(model["problem"]), not model["fits"])),
            "suggested": suggested,
            "served": main and main.name,
            "default": _default_name(),
            "download": download,
        }
