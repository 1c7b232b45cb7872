"""Q3_K as MLX's nvfp4, its wider form. The codes, -4 to 3, are exact in e2m1; the scales are rounded to e4m3."""

import math
from collections.abc import Iterable

import mlx.core as mx
import numpy as np

from mlx_run.quant.files.decoders import Array
from mlx_run.quant.forms import Arrays
from mlx_run.quant.planes import PLANES
from mlx_run.quant.repack.bits import column

Q3_K = PLANES["Q3_K"]
_E4M3_MAX, _E4M3_MIN_NORMAL = 448.0, 2.0**-6
_E2M1_CODES = (14, 13, 12, 10, 0, 2, 4, 5)


def lift(chunks: Iterable[Array]) -> float:
    """The smallest power of two that brings the scales of stored rows into e4m3's normal range, and none beyond it.

    The product is this much too large until it is divided, so more would risk float16's range for nothing.
    """
    units = np.abs(np.concatenate([column(rows.reshape(-1, 110), 108, 2, np.float16) for rows in chunks]))
    units = units[(units > 0) & np.isfinite(units)].astype(np.float32)
    if not units.size:
        return 1.0
    enough = math.ceil(math.log2(_E4M3_MIN_NORMAL / (4 * np.quantile(units, 0.1))))
    return 2.0 ** min(max(enough, 0), math.floor(math.log2(_E4M3_MAX / (32 * units.max()))))


def as_nvfp4(planes: Arrays, lifted_by: float) -> list[mx.array]:
    """The scales' signs move to the codes."""
    scales, _ = Q3_K.scaling(planes)
    codes = mx.array(_E2M1_CODES, mx.uint8)[Q3_K.codes(planes[0])].reshape(*scales.shape, -1)
    pairs = (codes ^ ((scales < 0).astype(mx.uint8)[..., None] << 3)).reshape(-1, 2)
    return [pairs[:, 0] | (pairs[:, 1] << 4), mx.to_fp8(mx.abs(scales) * lifted_by)]
