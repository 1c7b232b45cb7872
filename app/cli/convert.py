"""`mlx-run convert`: write a model as a standard MLX folder."""

import shlex
from typing import Annotated, Literal

from typer import Argument, Option

from mlx_run.app.cli.options import ModelArgument
from mlx_run.app.console.output import notice, printable, progress_bar
from mlx_run.errors import InputError


def convert(
    model: ModelArgument,
    out: Annotated[str, Argument(metavar="OUT", help="The folder to write, which must not exist yet.")],
    quantize: Annotated[
        int | None, Option("-q", "--quantize", metavar="BITS", help="Quantise matrices of more bits to BITS. Lossy.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        Option("--dtype", metavar="TYPE", help="Store numbers as float32, float16 or bfloat16. Default: as they are."),
    ] = None,
) -> None:
    """Write a model as an MLX folder, which mlx-lm loads too.

    A GGUF file's codes are kept, not quantised again. Prints the folder's path.
    """
    from mlx_run.app.convert import conversion
    from mlx_run.app.library.files import expand
    from mlx_run.app.system.memory import format_bytes

    if not out:
        raise InputError("OUT is empty: name the folder to write.")
    folder = expand(out)
    with progress_bar(model) as progress:
        result = conversion.convert(model, folder, dtype=dtype, quantize=quantize, progress=progress)
    print(printable(str(folder)), flush=True)
    for line in result.notices:
        notice(line)
    notice(f"Wrote {format_bytes(result.weight_bytes)}: `mlx-run -m {shlex.quote(str(folder))}` starts a chat.")
