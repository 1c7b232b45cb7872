"""Numbers and codes as MLX stores them."""

import numpy as np

from mlx_run.quant.files.decoders import Array, Groups, widen
from mlx_run.quant.files.stored_types import BF16, F32, StoredType
from mlx_run.quant.forms import Form

E4M3_MAX = 448.0
E4M3_MIN_NORMAL = 2.0**-6


def _drop_bits(numbers: Array, count: int) -> Array:
    """The bits of float32 numbers without the lowest `count`, rounded to even."""
    bits = numbers.view(np.uint32)
    return (bits + ((bits >> count) & 1) + (2 ** (count - 1) - 1)) >> count  # type: ignore[no-any-return]


def narrow(numbers: Array, stored: StoredType) -> Array:
    """float32 numbers as the bytes of F32, F16 or BF16 ones."""
    if stored == BF16:
        return _drop_bits(numbers, 16).astype(np.uint16).view(np.uint8)
    return numbers.astype(np.float32 if stored == F32 else np.float16).view(np.uint8)


def pack(codes: Array, bits: int) -> Array:
    """uint8 codes [n, ...] as each row's little-endian stream of bits."""
    rows = len(codes)
    words, filled = codes.reshape(rows, -1), bits
    # Join neighbours, doubling the word, until a word's codes fill whole bytes.
    while filled % 8:
        half = words.dtype.itemsize * 8
        pairs = words.view(f"u{half // 4}")
        words, filled = (pairs & (2**half - 1)) | (pairs >> half << filled), 2 * filled
    if filled == 8:
        return words.astype(np.uint8)
    return words.view(np.uint8).reshape(rows, -1, words.dtype.itemsize)[..., : filled // 8]


def affine(groups: Groups, bits: int, scale_type: StoredType) -> list[Array]:
    return [pack(groups.codes, bits), narrow(groups.scales, scale_type), narrow(groups.biases, scale_type)]


def quantise(weights: Array, form: Form, scale_type: StoredType) -> Groups:
    """The nearest codes on each group's grid, which is the one that its scale and bias give once rounded."""
    weights, top = weights.reshape(len(weights), -1, form.group), 2**form.bits - 1
    biases = widen(narrow(weights.min(axis=-1), scale_type), scale_type)
    # Rounded up a little, so that the largest weight stays on the grid. The floor is float16's smallest step.
    steps = np.maximum((weights.max(axis=-1) - biases) * (1.002 / top), 2.0**-24)
    scales = widen(narrow(steps, scale_type), scale_type)
    codes = (weights - biases[..., None]) * (1 / scales)[..., None] + 0.5
    return Groups(np.minimum(np.maximum(codes, 0), top).astype(np.uint8), scales, biases)


def nvfp4_from_q3_k(groups: Groups, lift: float) -> list[Array]:
    """Q3_K's codes, -4 to 3, are exact in e2m1. The scales' signs move to the codes; the rest is rounded to e4m3."""
    negative = (groups.scales.view(np.uint32) >> 31).astype(np.uint8)[..., None]
    magnitudes = np.maximum(groups.codes, 4) - np.minimum(groups.codes, 4)
    signs = ((groups.codes >> 2) ^ 1 ^ negative) << 3
    codes = np.minimum(magnitudes << 1, magnitudes + 2) | signs  # e2m1 spells 0, 1, 2, 3, 4 as 0, 2, 4, 5, 6
    # The factor gives a float32 the exponent bias of e4m3, subnormals included.
    rebased = np.minimum(np.abs(groups.scales) * lift, E4M3_MAX) * 2.0**-120
    return [pack(codes, 4), _drop_bits(rebased, 20).astype(np.uint8)]
