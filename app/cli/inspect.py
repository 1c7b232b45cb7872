"""`mlx-run inspect`: what a model's header says."""

import json
from typing import Any

from mlx_run.app.cli.options import ContextOption, DtypeOption, JsonOption, OptionalModelArgument, QuantizeOption
from mlx_run.app.console.output import print_json, print_table

_MAX_SETTING_WIDTH = 70


def inspect(
    model: OptionalModelArgument = None,
    context: ContextOption = None,
    dtype: DtypeOption = None,
    quantize: QuantizeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a model's settings, tensor types and memory needs.

    Only the header is read, and nothing is downloaded. The cache is sized for -c tokens, else for the whole context.
    """
    from dataclasses import asdict

    from mlx_run.app.exchange.options import checked_context
    from mlx_run.app.library.resolve import resolve
    from mlx_run.app.library.summary import summarise
    from mlx_run.app.system.memory import memory_limit

    found = resolve(model, download=False)
    summary = summarise(found, dtype=dtype, quantize=quantize, may_race=True)
    context = checked_context(context, summary.context_length, found.name)
    cache_bytes = summary.cache_bytes(context)
    limit = memory_limit()
    report = {
        "name": found.name,
        "path": found.path,
        "family": summary.family,
        "quantisation": summary.quantisation,
        "parameters": summary.parameters,
        "context_length": summary.context_length,
        "supports_tools": summary.takes_tools,
        "supports_reasoning": summary.reasons,
        "file_bytes": summary.file_bytes,
        "weight_bytes": summary.weight_bytes,
        "context": context,
        "cache_bytes": cache_bytes,
        "memory_limit_bytes": limit,
        "fits": summary.weight_bytes + cache_bytes <= limit,
        "settings": summary.settings,
        "tensor_types": [asdict(kind) for kind in summary.tensor_types],
    }
    (print_json if as_json else _print_report)(report)


def _print_report(report: dict[str, Any]) -> None:
    from mlx_run.app.system.memory import format_bytes

    total = format_bytes(report["weight_bytes"] + report["cache_bytes"])
    verdict = "fits" if report["fits"] else "does not fit"
    print_table(
        [
            ["Name", report["name"]],
            ["Path", str(report["path"])],
            ["Family", report["family"]],
            ["Quantisation", report["quantisation"]],
            ["Parameters", f"{report['parameters']:,}"],
            ["Context", f"{report['context_length']:,} tokens"],
            ["Tools", "yes" if report["supports_tools"] else "not in its chat template"],
            ["Reasoning", "yes" if report["supports_reasoning"] else "no"],
            ["On disk", format_bytes(report["file_bytes"])],
            ["Weights", f"{format_bytes(report['weight_bytes'])} in memory"],
            [
                "Cache",
                f"{format_bytes(report['cache_bytes'])} at {report['context']:,} tokens (it grows with the text)",
            ],
            ["Together", f"{total}, which {verdict} in this machine's {format_bytes(report['memory_limit_bytes'])}"],
        ]
    )
    print()
    rows = [["TYPE", "TENSORS", "ON DISK", "IN MEMORY", "REPACKED TO"]]
    for kind in report["tensor_types"]:
        sizes = map(format_bytes, (kind["file_bytes"], kind["packed_bytes"]))
        rows.append([kind["kind"], str(kind["count"]), *sizes, kind["form"]])
    print_table(rows, right=[1, 2, 3])
    print()
    print_table([["SETTING", "VALUE"], *([name, _brief(value)] for name, value in report["settings"].items())])


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.7g}"  # all that a GGUF's float32 holds
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text if len(text) <= _MAX_SETTING_WIDTH else text[: _MAX_SETTING_WIDTH - 1] + "…"
