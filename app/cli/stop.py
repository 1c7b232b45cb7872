"""`mlx-run stop`: unloading."""

import os
from contextlib import suppress

from mlx_run.app.cli.options import OptionalModelArgument
from mlx_run.app.console.output import notice
from mlx_run.errors import Error, InputError


def stop(model: OptionalModelArgument = None) -> None:
    """Unload a model, or with no name, all of them.

    A reply that is being written is finished first. `serve` and `menubar` go on, and load it again when asked.
    """
    from mlx_run.app.library.resolve import resolve
    from mlx_run.app.remote.finding import loaded, unload

    held = loaded()
    if model is not None:
        path = None
        with suppress(Error):
            path = os.path.realpath(resolve(model, download=False).path)
        held = [each for each in held if model.casefold() == each["name"].casefold() or path == each["path"]]
        if not held:
            raise InputError(f"{model} is not loaded. `mlx-run ps` shows what is.")
    if not held:
        notice("No model is loaded.")
    for each in unload([each["path"] for each in held]):
        if each["pinned"]:
            raise InputError(f"{each['name']} is spread over several machines: end process {each['pid']} instead.")
        notice(
            f"Unloaded {each['name']}." if each["gone"] else f"{each['name']} will be unloaded when its replies end."
        )
