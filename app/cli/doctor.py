"""`mlx-run doctor`: what this machine has, and whether the kernels work on it."""

import platform

import typer

from mlx_run.app.cli.console import print_table

_PACKAGES = ("mlx-run", "mlx", "mlx-lm")


def doctor() -> None:
    """Show the device, memory and versions, and check the kernels.

    Exits with 1 if a check fails. Models still run then, on MLX's own operations.
    """
    from mlx_run.archs import devices

    print_table(_machine())
    print()
    if not devices.uses_metal_kernels():
        print("The Metal kernels are not in use, so they were not checked.")
        return

    from mlx_run.archs.metal.survey import survey

    problems = {name: survey(dtype) for name, dtype in devices.DTYPES.items()}
    rows = [
        [kernel, *("FAILED" if each[kernel] else "ok" for each in problems.values())] for kernel in problems["float32"]
    ]
    print_table([["METAL KERNEL", *problems], *rows])
    if failures := [
        [f"{kernel}, {name}:", problem]
        for name, each in problems.items()
        for kernel, problem in each.items()
        if problem
    ]:
        print("\nPlain MLX runs in place of a kernel that fails, a little more slowly. Please report this output.")
        print_table(failures)
        raise typer.Exit(1)


def _machine() -> list[list[str]]:
    from importlib.metadata import version

    import mlx.core as mx
    import psutil

    from mlx_run.app.memory import format_bytes, memory_limit, on_gpu
    from mlx_run.archs import devices

    kernels = "MLX's own only"
    if devices.uses_metal_kernels():
        kernels = "MLX's and our Metal kernels"
    elif devices.uses_cpu_kernels():
        kernels = "our CPU kernels"
    info = mx.device_info()
    device = f"{info.get('device_name', 'unknown')} ({info.get('architecture', 'unknown')})"
    room = "is the GPU's working set" if on_gpu() else "is available"
    return [
        ["System", platform.platform()],
        ["Device", f"{mx.default_device().type.name.upper()}: {device}"],
        ["Memory", f"{format_bytes(psutil.virtual_memory().total)}, of which {format_bytes(memory_limit())} {room}"],
        [
            "Versions",
            ", ".join([*(f"{name} {version(name)}" for name in _PACKAGES), f"Python {platform.python_version()}"]),
        ],
        ["Kernels", kernels],
        ["Default dtype", str(devices.choose_dtype(None)).removeprefix("mlx.core.")],
    ]
