"""`mlx-run bench`: how fast a model runs here."""

from typing import Annotated, Any, Literal

from typer import Option

from mlx_run.app.cli.options import JsonOption, Loading, with_groups
from mlx_run.app.console.output import notice, print_json, print_table, progress_bar


@with_groups
def bench(
    *,
    loading: Loading,
    prompt: Annotated[int, Option("-p", "--prompt-tokens", min=1, metavar="N", help="Tokens to read.")] = 512,
    reply: Annotated[int, Option("-n", "--reply-tokens", min=1, metavar="N", help="Tokens to write.")] = 128,
    depth: Annotated[int, Option("-d", "--depth", min=0, metavar="N", help="Tokens already in the context.")] = 0,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1, metavar="N", help="Runs for each median.")] = 3,
    against: Annotated[
        Literal["mlx-lm"] | None, Option("--against", metavar="mlx-lm", help="Time mlx-lm on the same weights too.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a model's speed.

    Prefill and decoding are timed as in llama-bench's pp512 and tg128.
    """
    import platform
    from dataclasses import asdict
    from importlib.metadata import version

    import mlx.core as mx

    from mlx_run.app.measure import bench as measuring
    from mlx_run.archs.ops.devices import on_gpu

    work, model = measuring.Workload(prompt, reply, depth, repetitions), loading.load()
    measuring.check_fits(model, work)
    if against and not on_gpu():
        notice(f"Without a GPU, {against} may take seconds for each token: keep -p and -n small.")
    with progress_bar() as progress:
        speeds = {"mlx-run": measuring.measure(measuring.ours(model), work, progress)}
        model.close()
        if against:
            settings = {"dtype": loading.dtype, "quantize": loading.quantize}
            speeds[against] = measuring.measure_mlx_lm(model.path, model.tokenizer.size, work, progress, **settings)
    report: dict[str, Any] = {
        "model": model.name,
        "device": mx.device_info()["device_name"] if on_gpu() else f"CPU ({platform.machine()})",
        "versions": {package: version(package) for package in ("mlx", *speeds)},
        "workload": asdict(work),
        "bytes_per_token": measuring.bytes_per_token(model.path, work, loading.dtype, loading.quantize),
        "bandwidth_bytes_per_second": measuring.memory_bandwidth(),
        "results": {runner: speed._asdict() for runner, speed in speeds.items()},
    }
    for result in report["results"].values():
        result["bandwidth_share"] = result["decode"] * report["bytes_per_token"] / report["bandwidth_bytes_per_second"]
    (print_json if as_json else _print_report)(report)


def _print_report(report: dict[str, Any]) -> None:
    from mlx_run.app.system.memory import format_bytes

    work, versions = report["workload"], ", ".join(" ".join(pair) for pair in report["versions"].items())
    depth = f" @ d{work['depth']}" if work["depth"] else ""
    print_table([[f"{report['model']} on {report['device']}; {versions}"]])
    lines = {
        f"pp{work['prompt']}{depth}, tokens/s": lambda result: f"{result['prefill']:.1f}",
        f"tg{work['reply']}{depth}, tokens/s": lambda result: f"{result['decode']:.1f}",
        "First token": lambda result: f"{result['first_token_seconds']:.3f} s",
        "Peak memory": lambda result: format_bytes(result["peak_bytes"]),
        f"Share of {format_bytes(report['bandwidth_bytes_per_second'])}/s": lambda r: f"{r['bandwidth_share']:.0%}",
    }
    rows = [[label, *map(show, report["results"].values())] for label, show in lines.items()]
    print_table([["", *report["results"]], *rows], right=[1, 2])
