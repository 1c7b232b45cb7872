"""Reading safetensors headers. The library gives no offsets, which reading a few rows at a time needs."""

import json
import math
from pathlib import Path
from typing import Any

from mlx_run.errors import ModelFileError, UnsupportedError
from mlx_run.quant.files.not_models import refuse_impostor
from mlx_run.quant.files.stored_types import BF16, F16, F32, StoredType
from mlx_run.quant.files.tensors import MlxQuantisedTensor, StoredTensor, Tensor, check_extents
from mlx_run.quant.forms import ALL_FORMS, Form

MAX_HEADER_BYTES = 16 << 20

_FLOAT_KINDS = {kind.name: kind for kind in (F32, F16, BF16)}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = file.read(header_size) if header_size <= MAX_HEADER_BYTES else b""
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(entry, path, 8 + header_size) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        refuse_impostor(path)
        raise ModelFileError(f"{path.name} is cut short or damaged in its header. Download it again.") from None
    check_extents(tensors, path, file_size)
    return tensors


def _tensor(entry: dict[str, Any], path: Path, data_start: int) -> StoredTensor:
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if len(shape) > 8 or not all(type(number) is int and number >= 0 for number in (*shape, begin, end, end - begin)):
        raise ValueError
    name = entry["dtype"]
    kind = _FLOAT_KINDS.get(name) or StoredType(str(name), 1, (end - begin) // max(math.prod(shape), 1), None)
    tensor = StoredTensor(kind, shape, path, data_start + begin)
    if kind.form and tensor.nbytes != end - begin:
        raise ValueError
    return tensor


def join_quantised(tensors: dict[str, Tensor], settings: dict[str, Any]) -> dict[str, Tensor]:
    """Make one tensor of each weight that MLX has quantised. `settings` is config.json's "quantization"."""
    joined = dict(tensors)
    for name in tensors:
        module = name.removesuffix(".scales")
        if module == name or f"{module}.weight" not in tensors:
            continue
        parts = tuple(
            joined.pop(key) for part in ("weight", "scales", "biases") if (key := f"{module}.{part}") in joined
        )
        own_settings = settings.get(module)
        joined[f"{module}.weight"] = _join(module, parts, own_settings if isinstance(own_settings, dict) else settings)
    return joined


def _join(module: str, parts: tuple[Tensor, ...], settings: dict[str, Any]) -> MlxQuantisedTensor:
    form = Form(settings.get("mode", "affine"), settings.get("bits", 0), settings.get("group_size", 0))
    if form not in ALL_FORMS or not form.bits:
        raise UnsupportedError(
            f"{module!r} is quantised as {str(form)!r}, which mlx-run lacks; get a 4-bit or 8-bit one."
        )
    form = ALL_FORMS[ALL_FORMS.index(form)]
    codes, scales, *biases = parts
    is_affine, groups = form.mode == "affine", scales.columns
    agrees = (
        (codes.kind.name, codes.kind.size) == ("U32", 4)
        and codes.shape[:-1] == scales.shape[:-1]
        and codes.columns * 32 == groups * form.group * form.bits
        and (scales.kind.form is not None if is_affine else scales.kind.size == 1)
        and [(part.kind, part.shape) for part in biases] == [(scales.kind, scales.shape)] * is_affine
    )
    if not agrees:
        raise ModelFileError(f"{module!r} is not quantised as config.json says ({form}); download the model again.")
    size = form.group * form.bits // 8 + scales.kind.size * (1 + is_affine)
    kind = StoredType(f"{form.bits}-bit" if is_affine else form.mode, form.group, size, form, scales.kind)
    return MlxQuantisedTensor(kind, (*codes.shape[:-1], groups * form.group), parts)
