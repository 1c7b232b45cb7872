"""`mlx-run ps`: the models that are loaded."""

from typing import Any

from mlx_run.app.cli.options import JsonOption
from mlx_run.app.console.output import notice, print_json, print_table


def ps(as_json: JsonOption = False) -> None:
    """Show the models that serve, menubar and --keep have loaded."""
    from mlx_run.app.remote.finding import loaded

    models = loaded()
    if as_json:
        print_json(models)
    elif models:
        print_table([["NAME", "MEMORY", "HELD BY", "UNLOADS"], *map(_row, models)], right=[1])
    else:
        notice("No model is loaded.")


def _row(model: dict[str, Any]) -> list[str]:
    from mlx_run.app.system.memory import format_bytes

    seconds = model["seconds_left"]
    if seconds is None:
        when = "never"
    else:
        span = f"{seconds:.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
        when = f"{span} after its last reply" if model["busy"] else f"in {span}"
    return [model["name"], format_bytes(model["memory_bytes"]), f"{model['holder']} (process {model['pid']})", when]
