"""The options of the commands that can use a model which is already loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from mlx_run.app.cli.declared import Option
from mlx_run.app.cli.options import Loading
from mlx_run.app.cluster import launched
from mlx_run.app.system.settings import Setting
from mlx_run.errors import InputError

if TYPE_CHECKING:
    from mlx_run.app.remote.model import AnyModel

MAX_MINUTES = 365 * 24 * 60
KEEP: Setting[float] = Setting("keep", 0, lambda value: type(value) in (int, float) and 0 <= value <= MAX_MINUTES)


def checked_minutes(minutes: float) -> float:
    if not KEEP.is_valid(minutes):
        raise InputError(f"--keep takes 0 to {MAX_MINUTES:,} minutes, not {minutes:g}.")
    return minutes


@dataclass(frozen=True)
class Sharing:
    """Where the model runs."""

    keep: Annotated[
        float | None, Option("--keep", metavar="MINUTES", help="Leave the model loaded until it is unused for so long.")
    ] = None
    local: Annotated[bool, Option("--local", help="Load the model here, even if a running server has it.")] = False

    def open(self, loading: Loading) -> "AnyModel":
        from mlx_run.app.library.resolve import resolve
        from mlx_run.app.remote.finding import shared_model

        minutes = KEEP.get() if self.keep is None else checked_minutes(self.keep)
        if self.local and self.keep:
            raise InputError("--local ends the model with the command, and --keep leaves it loaded: give only one.")
        if self.local or launched():
            return loading.load()
        with loading.shown() as progress:
            found, keywords = resolve(loading.ref, progress=progress), loading.keywords()
            if loading.draft_model:
                keywords["draft_model"] = resolve(loading.draft_model, progress=progress)
            return shared_model(found, keywords, 60 * minutes, _start_keeper, progress)


def _start_keeper() -> Path:
    from mlx_run.app.server import keeper

    return keeper.start()
