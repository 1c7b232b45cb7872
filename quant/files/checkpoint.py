"""Opening a model's files, whatever their format. Only headers are read."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_run.errors import ModelFileError, ModelNotFoundError
from mlx_run.quant.files.gguf_file import read_gguf
from mlx_run.quant.files.names import is_companion, part_names, shard_names
from mlx_run.quant.files.not_models import refuse_impostor
from mlx_run.quant.files.safetensors_file import join_fp8, join_mxfp4, join_quantised, read_safetensors
from mlx_run.quant.files.tensors import Tensor

MAX_JSON_BYTES = 16 << 20

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    path: Path
    """A GGUF file or a folder."""
    is_gguf: bool
    metadata: dict[str, Any]
    """The GGUF's keys, or config.json."""
    tensors: dict[str, Tensor]


def open_checkpoint(path: Path) -> Checkpoint:
    """Open a GGUF file, a folder that holds one, or a safetensors folder. It may turn out to have no tensors."""
    try:
        if path.is_dir():
            return _open_folder(path)
        if not path.is_file():
            raise ModelNotFoundError(f"There is no model file or folder at {path}.")
        if path.suffix == ".safetensors" or path.name == "config.json":
            return _open_safetensors(path.parent)
        metadata, tensors = read_gguf(path)
        return Checkpoint(path, True, metadata, dict(tensors))
    except OSError as error:
        raise _unreadable(error, path) from None


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    try:
        if path.stat().st_size > limit:
            raise ModelFileError(f"{path.name} is larger than the limit of {limit >> 20} MiB; download it again.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise _unreadable(error, path) from None
    except (ValueError, RecursionError) as error:
        refuse_impostor(path)
        raise ModelFileError(f"{path.name} is not valid JSON ({error}); mend it or download it again.") from None
    if not isinstance(content, dict):
        raise ModelFileError(f"{path.name} does not hold a JSON object; mend it or download it again.")
    return content


def _unreadable(error: OSError, path: Path) -> ModelFileError:
    return ModelFileError(f"Cannot read {error.filename or path}: {error.strerror}.")


def _files(folder: Path, *suffixes: str) -> list[Path]:
    """Hidden files are left out: macOS writes a `._NAME` beside each file on a foreign disk."""
    return sorted(file for file in folder.iterdir() if file.suffix.lower() in suffixes and file.name[0] != ".")


def _open_folder(folder: Path) -> Checkpoint:
    ggufs = _files(folder, ".gguf")
    if not ggufs or (_files(folder, ".safetensors") and (folder / "config.json").exists()):
        return _open_safetensors(folder)
    ggufs = [file for file in ggufs if not is_companion(file.name)] or ggufs
    models = {part_names(file.name)[0]: file for file in reversed(ggufs)}
    if len(models) > 1:
        names = ", ".join(sorted(file.name for file in models.values()))
        raise ModelFileError(f"{folder} holds several GGUF models; name one of them: {names}.")
    return open_checkpoint(ggufs[0])


def _open_safetensors(folder: Path) -> Checkpoint:
    files = _weight_files(folder)
    if not (folder / "config.json").exists():
        if not files:
            raise no_weights(folder)
        raise ModelFileError(f"{folder} has no config.json; get the model's whole folder, not an adapter or one file.")
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= read_safetensors(file)
    config = read_json(folder / "config.json")
    if isinstance(quantisation := config.get("quantization"), dict):
        tensors = join_quantised(tensors, quantisation)
    return Checkpoint(folder, False, config, join_fp8(join_mxfp4(tensors), config.get("quantization_config")))


def _weight_files(folder: Path) -> list[Path]:
    present = _files(folder, ".safetensors")
    index = folder / "model.safetensors.index.json"
    if not present or (folder / "model.safetensors") in present or not index.exists():
        return [file for file in present if file.name.startswith("model")] or present
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelFileError(f"{index.name} has no weight_map; download it again.")
    named = shard_names(set(map(str, weight_map.values())), [file.name for file in present])
    if missing := sorted(named - {file.name for file in present}):
        raise ModelFileError(f"{folder} lacks {missing[0]!r}, a part of the weights; download the model again.")
    return [file for file in present if file.name in named]


def no_weights(folder: Path) -> ModelFileError:
    if _files(folder, *_PICKLE_SUFFIXES):
        return ModelFileError(
            f"{folder} has only PyTorch pickles, which can run code; get the model as safetensors or GGUF."
        )
    return ModelFileError(f"{folder} has no weights; name a folder with .safetensors files, or a GGUF file.")
