"""From any model of our families to a folder that mlx-run and mlx-lm both load."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_run.app.convert.config import folder_config, mlx_lm_caveat
from mlx_run.app.convert.parameters import Parameters, stored_dtype
from mlx_run.app.convert.shards import write_shards
from mlx_run.app.convert.staging import check_free, check_room, staged
from mlx_run.app.exchange.options import Options, model_defaults
from mlx_run.app.library.resolve import resolve
from mlx_run.app.text.files.loading import tokenizer_for
from mlx_run.archs.load.blueprint import Blueprint, family_name, fits_float16, plan
from mlx_run.archs.load.towers import text_model
from mlx_run.archs.ops.devices import choose_ops
from mlx_run.errors import UnsupportedError
from mlx_run.progress import Progress, silent
from mlx_run.quant.files.checkpoint import Checkpoint, read_json


@dataclass(frozen=True)
class Conversion:
    weight_bytes: int
    notices: list[str]


def convert(
    ref: str | Path, out: Path, *, dtype: str | None = None, quantize: int | None = None, progress: Progress = silent
) -> Conversion:
    """`dtype` is that of scales and of unquantised weights; by default, what the source stores."""
    check_free(out)
    checkpoint = resolve(ref, progress=progress).open()
    if not dtype and (dtype := stored_dtype(text_model(checkpoint))) == "float16" and not fits_float16(checkpoint):
        dtype = "bfloat16"  # mlx-lm computes in the folder's type
    blueprint = plan(checkpoint, choose_ops(dtype, may_race=False), quantize)
    if not isinstance(blueprint, Blueprint):
        raise UnsupportedError(
            f"Model type {family_name(checkpoint)!r} runs through mlx-lm, which loads it as it is; "
            "to quantise it, use `mlx_lm.convert`."
        )
    tokenizer, parameters = tokenizer_for(checkpoint), Parameters(blueprint)
    with staged(out) as folder:
        check_room(folder, parameters.nbytes, out)
        write_shards(folder, parameters, progress)
        _write_json(folder / "generation_config.json", _generation_config(checkpoint))
        tokenizer.save(folder)
        # Last, so that no runner takes what a kill leaves behind for a model.
        _write_json(folder / "config.json", folder_config(blueprint, parameters, sorted(tokenizer.stop_ids)))
    return Conversion(parameters.nbytes, [line for line in (parameters.widening, mlx_lm_caveat(blueprint)) if line])


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    if (file := checkpoint.path / "generation_config.json").exists():
        return read_json(file)
    ours, stated = vars(Options()), vars(model_defaults(checkpoint))
    settings = {name: value for name, value in stated.items() if value != ours[name]}
    return settings | {"do_sample": stated["temperature"] > 0}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
