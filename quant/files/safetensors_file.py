"""Reading safetensors headers. The library gives no offsets, which reading a few rows at a time needs."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlx_run.errors import ModelFileError, UnsupportedError
from mlx_run.quant.files.not_models import refuse_impostor
from mlx_run.quant.files.stored_types import BF16, F16, F32, FP8, StoredType
from mlx_run.quant.files.tensors import Fp8Tensor, MlxQuantisedTensor, OpenFile, StoredTensor, Tensor, check_extents
from mlx_run.quant.forms import MLX_FORMS, MXFP4, Affine, Form

MAX_HEADER_BYTES = 16 << 20
USUAL_GROUP = 64

_FLOAT_TYPES = {stored.name: stored for stored in (F32, F16, BF16)}


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    file = OpenFile(path)
    header_size = int.from_bytes(file.head(8), "little")
    header = file.head(header_size, 8) if header_size <= MAX_HEADER_BYTES else b""
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        tensors = {name: _tensor(name, entry, file, 8 + header_size) for name, entry in entries.items()}
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        refuse_impostor(path)
        raise ModelFileError(f"{path.name} is cut short or damaged in its header. Download it again.") from None
    check_extents(tensors, file)
    return tensors


def _tensor(name: str, entry: dict[str, Any], file: OpenFile, data_start: int) -> StoredTensor:
    shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
    if len(shape) > 8 or not all(type(number) is int and number >= 0 for number in (*shape, begin, end, end - begin)):
        raise ValueError
    dtype = entry["dtype"]
    stored = _FLOAT_TYPES.get(dtype) or StoredType(str(dtype), 1, (end - begin) // max(math.prod(shape), 1), None)
    tensor = StoredTensor(stored, shape, name, file, data_start + begin)
    if stored.form and tensor.nbytes != end - begin:
        raise ValueError
    return tensor


def join_mxfp4(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Make one tensor `X` of Hugging Face's `X_blocks` [..., groups, 16] and `X_scales`, which are MLX's mxfp4."""
    joined = dict(tensors)
    for name, blocks in tensors.items():
        module = name.removesuffix("_blocks")
        if module == name or (scales := joined.pop(f"{module}_scales", None)) is None:
            continue
        if blocks.shape != (*scales.shape, 16) or not scales.shape or {blocks.type.size, scales.type.size} != {1}:
            raise ModelFileError(f"{name!r} and its scales are not MXFP4; download the model again.")
        *leading, groups = scales.shape
        parts = (replace(joined.pop(name), shape=(*leading, 16 * groups)), scales)
        stored = StoredType("MXFP4", 32, 17, MXFP4, scales.type)
        joined[module] = MlxQuantisedTensor(stored, (*leading, 32 * groups), parts)
    return joined


def join_fp8(tensors: dict[str, Tensor], settings: Any) -> dict[str, Tensor]:
    """Make one tensor of each e4m3 weight and its scales. `settings` is config.json's "quantization_config"."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if codes.type.name != "F8_E4M3" or len(codes.shape) < 2:
            continue
        if (scales := joined.pop(f"{name}_scale_inv", None) or joined.pop(f"{name}_scale", None)) is None:
            continue
        for unused in ("activation_scale", "input_scale"):  # for rounding activations to e4m3 too
            joined.pop(name.removesuffix(".weight") + ("." if name.endswith(".weight") else "_") + unused, None)
        tile = _fp8_tile(
            codes.shape, scales.shape, settings.get("weight_block_size") if isinstance(settings, dict) else None
        )
        if tile is None or scales.type.form is None or codes.type.size != 1:
            raise ModelFileError(f"The scales of {name!r} do not fit it; download the model again.")
        joined[name] = Fp8Tensor(FP8, codes.shape, codes, scales, tile)
    return joined


def _fp8_tile(shape: tuple[int, ...], scales: tuple[int, ...], stated: Any) -> tuple[int, int] | None:
    """The rows and columns that share a scale."""
    *stack, rows, columns = shape
    if math.prod(scales) in (1, math.prod(stack)):
        return rows, columns
    is_stated = isinstance(stated, list) and len(stated) == 2 and all(type(n) is int and n > 0 for n in stated)
    for height, width in (stated if is_stated else (128, 128), (1, max(columns, 1))):
        if scales == (*stack, -(-rows // height), -(-columns // width)):
            return height, width
    return None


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
    stated = {"mode": settings.get("mode", "affine")} | {key: settings.get(key) for key in ("bits", "group_size")}
    stated["group_size"] = stated["group_size"] or USUAL_GROUP
    if (said := next((form for form in MLX_FORMS if form.exported == stated), None)) is None:
        raise UnsupportedError(f"{module!r} is quantised as {stated}, which mlx-run lacks; get a 4-bit or 8-bit one.")
    # Not every converter lists the modules in another form. A wrong guess gives a width that the model refuses.
    groups = (said.group, USUAL_GROUP) if isinstance(said, Affine) else (USUAL_GROUP,)
    guesses = [form for group in (*groups, 16, 32) for form in MLX_FORMS if form.group == group]
    if (form := next((form for form in (said, *guesses) if _fits(form, *parts)), None)) is None:
        raise ModelFileError(f"{module!r} is not quantised as config.json says ({said}); download the model again.")
    codes, scales, is_affine = parts[0], parts[1], isinstance(form, Affine)
    size = form.group * form.bits // 8 + scales.type.size * (1 + is_affine)
    stored = StoredType(f"{form.bits}-bit" if is_affine else str(form), form.group, size, form, scales.type)
    return MlxQuantisedTensor(stored, (*codes.shape[:-1], scales.columns * form.group), parts)


def _fits(form: Form, codes: Tensor, scales: Tensor, *biases: Tensor) -> bool:
    is_affine = isinstance(form, Affine)
    return (
        (codes.type.name, codes.type.size) == ("U32", 4)
        and codes.shape[:-1] == scales.shape[:-1]
        and codes.columns * 32 == scales.columns * form.group * form.bits
        and (scales.type.form is not None if is_affine else scales.type.size == 1)
        and [(part.type, part.shape) for part in biases] == [(scales.type, scales.shape)] * is_affine
    )
