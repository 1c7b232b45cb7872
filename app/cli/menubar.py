"""`mlx-run menubar`."""

import sys
from typing import Annotated, Literal

from typer import Option

from mlx_run.app.cli.options import Loading, with_groups
from mlx_run.app.console.output import notice
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.errors import UnsupportedError

PORT = 8642
"""Not `serve`'s, which a program that runs all day should leave free."""


@with_groups
def menubar(
    loading: Loading,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="If it is in use, a free one is taken.")] = PORT,
    login: Annotated[
        Literal["on", "off"] | None, Option(metavar="on|off", help="Start at login with these options, or stop that.")
    ] = None,
) -> None:
    """Chat from the menu bar. On other systems, in the browser."""
    from mlx_run.app.menubar.launcher import launch

    if login is None:
        launch(ServerSettings(loading.ref, port=port, **loading.keywords()), native=_is_mac())
    else:
        _set_login(login == "on", loading, port)


def _is_mac() -> bool:
    return sys.platform == "darwin"


def _set_login(on: bool, loading: Loading, port: int) -> None:
    from mlx_run.app.menubar import login

    if not _is_mac():
        raise UnsupportedError("--login needs macOS. Elsewhere, add `mlx-run menubar` to your desktop's start-up list.")
    if not on:
        login.disable()
        notice("mlx-run will not start at login.")
        return
    values = {"ctx-size": loading.context, "dtype": loading.dtype, "quantize": loading.quantize}
    models = {
        name: _anywhere(ref) for name, ref in (("model", loading.ref), ("draft-model", loading.draft_model)) if ref
    }
    arguments = [f"--{name}={value}" for name, value in (models | values | {"port": port}).items() if value is not None]
    login.enable(arguments + ["--force"] * loading.force)
    notice(f"mlx-run will start at your next login ({login.agent_path()}). `mlx-run menubar` starts it now.")


def _anywhere(ref: str) -> str:
    """The name that means the same from any folder."""
    from mlx_run.app.library.resolve import local_path, resolve

    resolve(ref, download=False)  # A mistake would otherwise show only as a missing icon.
    return str(local_path(ref) or ref)
