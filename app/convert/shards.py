"""Writing safetensors shards, each of which is in memory until it is written."""

import json
from pathlib import Path

from safetensors import SafetensorError, TensorSpec, serialize_file

from mlx_run.app.convert.parameters import Parameter, Parameters
from mlx_run.progress import Progress
from mlx_run.quant.packed import host_bytes

SHARD_BYTES = 10**9


def write_shards(folder: Path, parameters: Parameters, progress: Progress) -> None:
    shards = _shards(parameters)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        held, specs = [], {}
        for parameter in shard:
            for (key, outline), array in zip(parameter.outline.items(), parameters.arrays(parameter), strict=True):
                held.append(data := host_bytes(array))
                dtype = str(outline.dtype).rpartition(".")[2]
                specs[key] = TensorSpec(dtype=dtype, shape=outline.shape, data_ptr=data.ctypes.data, data_len=data.size)
                weight_map[key] = name
            progress("Converting", parameters.made_bytes, parameters.nbytes)
        try:
            serialize_file(specs, folder / name, {"format": "mlx"})
        except SafetensorError as error:
            raise OSError(None, str(error).rpartition(": ")[2]) from None
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # the library leaves it private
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
