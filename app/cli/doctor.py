"""`mlx-run doctor`: what this machine has, and whether the kernels work on it."""

import platform
from typing import TYPE_CHECKING

import typer

from mlx_run.app.console.output import print_table

if TYPE_CHECKING:
    from mlx_run.archs.ops.plain import Ops

_PRODUCT_TOLERANCE = 0.1  # far above rounding, even in bfloat16, and far below what a broken kernel gives
_PACKAGES = ("mlx-run", "mlx", "mlx-lm")


def doctor() -> None:
    """Show the device, memory and versions, check the kernels, and on a Mac time them against MLX's.

    Exits with 1 if a check fails.
    """
    from mlx_run.archs.ops import devices

    print_table(_machine())
    problems = {name: _checks(name) for name in devices.DTYPES}
    rows = [[check, *("FAILED" if of[check] else "ok" for of in problems.values())] for check in problems["float32"]]
    print()
    print_table([["CHECK", *problems], *rows])
    failures = [[f"{check}, {name}:", why] for name, of in problems.items() for check, why in of.items() if why]
    if devices.uses_metal_kernels():
        failures += [[f"{name}:", "a product kernel failed its check"] for name in _print_races()]
    else:
        print("The Metal kernels are not in use, so they were not checked.")
    if failures:
        print("\nPlain MLX replaces a Metal kernel that fails. MLX_RUN_KERNELS=mlx turns all our kernels off.")
        print_table(failures)
        raise typer.Exit(1)


def _checks(dtype_name: str) -> dict[str, str | None]:
    """For each check, why it failed, or None."""
    from mlx_run.archs.ops.devices import choose_ops, uses_metal_kernels
    from mlx_run.archs.ops.metal.survey import survey

    ops = choose_ops(dtype_name)
    return {"4-bit product": _check_product(ops), **(survey(ops.dtype) if uses_metal_kernels() else {})}


def _print_races() -> list[str]:
    """Returns the types that could not be timed."""
    from mlx_run.archs.ops.devices import choose_ops, dtype_name
    from mlx_run.quant.metal import race, survey
    from mlx_run.quant.repack.filling import Planner

    planner = Planner(choose_ops(fits_float16=True))
    dtype = planner.products.dtype
    print(f"\nMilliseconds for a {race.SIDE} x {race.SIDE} product in {dtype_name(dtype)}: ours, and MLX's wider form")
    rows = [["TYPE", "1 TOKEN", "MLX", f"{race.PROMPT} TOKENS", "MLX", "HELD AS"]]
    races = survey.races(dtype)
    for form, times in races.items():
        pairs = (times.token, times.wider_token, times.prompt, times.wider_prompt)
        cells = ["FAILED", "", "FAILED", ""] if times == race.FAILED else [f"{1000 * each:.3f}" for each in pairs]
        rows.append([form.name, *cells, str(form if planner.keeps(form) else form.wider)])
    print_table(rows, right=[1, 2, 3, 4])
    return [form.name for form, times in races.items() if times == race.FAILED]


def _check_product(ops: "Ops") -> str | None:
    """Most of a model's work, by whichever kernel does it here."""
    import mlx.core as mx
    import numpy as np

    from mlx_run.quant.forms import Affine
    from mlx_run.quant.packed import Packed

    random = np.random.default_rng(0)
    x, matrix = random.standard_normal((1, 512)), random.standard_normal((64, 512))
    try:
        arrays = mx.quantize(mx.array(matrix, ops.dtype), group_size=32, bits=4)
        want = x @ np.array(mx.dequantize(*arrays, group_size=32, bits=4).astype(mx.float32)).T
        got = ops.linear(mx.array(x, ops.activation_dtype), (Packed(Affine(4, 32), arrays[0], tuple(arrays[1:])),))
        error = np.abs(np.array(got.astype(mx.float32)) - want).max() / np.abs(want).max()
    except RuntimeError as failure:
        return str(failure)
    return None if error < _PRODUCT_TOLERANCE else f"it is wrong by {error:.0%}"


def _machine() -> list[list[str]]:
    from importlib.metadata import version

    import mlx.core as mx
    import psutil

    from mlx_run.app.system.memory import format_bytes, memory_limit
    from mlx_run.archs.ops import devices

    kernels = "MLX's own only"
    if devices.uses_metal_kernels():
        kernels = "MLX's and our Metal kernels"
    elif devices.uses_cpu_kernels():
        kernels = "our CPU kernels"
    info = mx.device_info()
    device = f"{info.get('device_name', 'unknown')} ({info.get('architecture', 'unknown')})"
    room = "is the GPU's working set" if devices.on_gpu() else "is available"
    return [
        ["System", platform.platform()],
        ["Device", f"{mx.default_device().type.name.upper()}: {device}"],
        ["Memory", f"{format_bytes(psutil.virtual_memory().total)}, of which {format_bytes(memory_limit())} {room}"],
        [
            "Versions",
            ", ".join([*(f"{name} {version(name)}" for name in _PACKAGES), f"Python {platform.python_version()}"]),
        ],
        ["Kernels", kernels],
        ["Default dtype", devices.dtype_name(devices.choose_dtype(None, fits_float16=True))],
    ]
