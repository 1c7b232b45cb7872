"""Writing safetensors shards as their rows come. The library wants a whole shard in memory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_run.app.convert.parameters import Parameter, Parameters
from mlx_run.progress import Progress
from mlx_run.quant.packed import host_bytes

SHARD_BYTES = 5 * 10**9

_TYPE_NAMES = {mx.float32: "F32", mx.float16: "F16", mx.bfloat16: "BF16", mx.uint32: "U32", mx.uint8: "U8"}


def write_shards(folder: Path, parameters: Parameters, progress: Progress) -> None:
    shards, done = _shards(parameters), 0
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        weight_map |= {key: name for parameter in shard for key in parameter.outline}
        for written in _write_shard(folder / name, shard, parameters):
            done += written
            progress("Converting", done, parameters.nbytes)
    index = {"metadata": {"total_size": parameters.nbytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), "utf-8")


def _shards(parameters: Parameters) -> list[list[Parameter]]:
    shards: list[list[Parameter]] = []
    room = 0
    for parameter in parameters.by_name.values():
        if parameter.nbytes > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(parameter)
        room -= parameter.nbytes
    return shards


def _write_shard(path: Path, shard: list[Parameter], parameters: Parameters) -> Iterator[int]:
    """Yields the size of each write."""
    header, offsets = _header({name: array for parameter in shard for name, array in parameter.outline.items()})
    with path.open("xb") as file:
        file.write(header)
        for parameter in shard:
            for arrays in parameters.slices(parameter):
                for name, array in zip(parameter.outline, arrays, strict=True):
                    file.seek(len(header) + offsets[name])
                    offsets[name] += file.write(host_bytes(array).data)
                    yield array.nbytes


def _header(arrays: dict[str, mx.array]) -> tuple[bytes, dict[str, int]]:
    """With the offset of each array after it. Wider types go first, which keeps every array aligned."""
    entries: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    offsets, end = {}, 0
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize):
        offsets[name], end = end, end + array.nbytes
        entries[name] = {"dtype": _TYPE_NAMES[array.dtype], "shape": array.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets
