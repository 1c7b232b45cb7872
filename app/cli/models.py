"""`mlx-run models`: what is on this machine, and what can be had by a short name."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from mlx_run.app.cli.options import JsonOption
from mlx_run.app.console.output import notice, print_json, print_table


def models(
    available: Annotated[
        bool, Option("--available", help="List the short names, and which suit this machine.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List the models on this machine.

    They are those in the Hugging Face cache, LM Studio's folders and Ollama's store. Each runs in place, by its name.
    """
    (_list_catalog if available else _list_installed)(as_json)


def _list_installed(as_json: bool) -> None:
    from mlx_run.app.library.catalog import STARTER
    from mlx_run.app.library.installed import installed
    from mlx_run.app.library.stores import find_stored
    from mlx_run.app.system.memory import format_bytes, memory_limit
    from mlx_run.app.system.settings import default_model

    found = installed()
    default = find_stored(default_model() or STARTER.ref)
    default_path = default.path if default else None
    if as_json:
        print_json([asdict(model) | {"default": model.path == default_path} for model in found])
        return
    if not found:
        notice("There are no models on this machine yet: `mlx-run models --available` lists some to pull.")
        return
    rows = [["NAME", "SOURCE", "FAMILY", "QUANT", "MEMORY", "FITS"]]
    for model in found:
        if model.problem:
            rows.append([model.name, model.source, "-", "-", "-", "cannot run"])
        else:
            fit = _yes_or_no(model.fits) + (" (default)" if model.path == default_path else "")
            rows.append(
                [model.name, model.source, model.family, model.quantisation, format_bytes(model.needed_bytes), fit]
            )
    print_table(rows, right=[4])
    why = " `mlx-run inspect NAME` says why one cannot run." if any(model.problem for model in found) else ""
    notice(f"This machine has {format_bytes(memory_limit())} for models.{why}")


def _list_catalog(as_json: bool) -> None:
    from mlx_run.app.library.catalog import CATALOG, suggestion
    from mlx_run.app.library.stores import find_stored
    from mlx_run.app.system.memory import format_bytes, memory_limit

    limit = memory_limit()
    here = {model for model in CATALOG if (stored := find_stored(model.name)) and stored.whole}
    if as_json:
        print_json([asdict(each) | {"fits": each.needed_bytes <= limit, "installed": each in here} for each in CATALOG])
        return
    rows = [["NAME", "DOWNLOAD", "MEMORY", "FITS", "ABOUT"]]
    for model in CATALOG:
        download = "here" if model in here else format_bytes(model.download_bytes)
        fit = _yes_or_no(model.needed_bytes <= limit)
        rows.append([model.name, download, format_bytes(model.needed_bytes), fit, model.description])
    print_table(rows, right=[1, 2])
    advice = f" A good start: `mlx-run -m {best.name}`." if (best := suggestion()) else ""
    notice(f"This machine has {format_bytes(limit)} for models.{advice}")


def _yes_or_no(answer: bool) -> str:
    return "yes" if answer else "no"
