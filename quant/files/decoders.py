"""Stored numbers as float32, on the host: for small tensors, and for types that no recipe knows."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.files.stored_types import BF16, DTYPES, F16, MXFP4_IN_ORDER, StoredType
from mlx_run.quant.forms import MXFP4

Array = NDArray[Any]


def widen(data: Array, stored: StoredType) -> Array:
    """Bytes of F32, F16 or BF16 numbers as float32."""
    if stored == BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16).astype(np.float32) if stored == F16 else data.view(np.float32)


def mlx_parts(rows: Array, stored: StoredType) -> list[Array]:
    """The bytes of each array of a tensor that MLX quantised."""
    assert stored.form and stored.scale_type
    widths = stored.form.widths(rows.shape[1] // stored.size * stored.block, DTYPES.get(stored.scale_type, mx.uint8))
    return np.split(rows, np.cumsum([width * dtype.size for width, dtype in widths[:-1]]), axis=1)


def decode(rows: Array, stored: StoredType) -> Array:
    """Bytes [n, whole blocks] as float32 weights [n, weights]."""
    if stored.block == 1:
        return widen(rows, stored)
    if stored.form and stored.scale_type:
        codes, *scaling = mlx_parts(rows, stored)
        scaling = [widen(part, stored.scale_type) if stored.scale_type in DTYPES else part for part in scaling]
        return np.array(stored.form.decode([mx.array(part.copy()) for part in (codes.view(np.uint32), *scaling)]))
    blocks = rows.reshape(-1, stored.size)
    if stored == MXFP4_IN_ORDER:
        weights = np.array(MXFP4.decode([mx.array(blocks[:, 1:].copy().view(np.uint32)), mx.array(blocks[:, :1])]))
    else:
        import gguf

        weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[stored.name])
    return weights.reshape(len(rows), -1)
