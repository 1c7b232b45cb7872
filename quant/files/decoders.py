"""GGUF blocks, bytes [blocks, block size], taken apart into whole-number codes and the scales that apply to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.files.stored_types import BF16, F16, StoredType
from mlx_run.quant.forms import NVFP4, Affine

Array = NDArray[Any]


class Groups(NamedTuple):
    """weights = codes * scales + biases, with uint8 codes [blocks, groups, group size] and float32 [blocks, groups]."""

    codes: Array
    scales: Array
    biases: Array

    def weights(self) -> Array:
        return self.codes.astype(np.float32) * self.scales[..., None] + self.biases[..., None]


def widen(data: Array, stored: StoredType) -> Array:
    """Bytes of F32, F16 or BF16 numbers as float32."""
    if stored == BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(np.float16).astype(np.float32) if stored == F16 else data.view(np.float32)


def _half(blocks: Array, offset: int) -> Array:
    return widen(blocks[:, offset : offset + 2], F16)


def _fields(data: Array, width: int, run: int) -> Array:
    """GGUF's bit layout: each run of bytes gives its lowest `width` bits first, then the next, and so on."""
    runs = data.reshape(len(data), -1, 1, run)
    fields = [(runs >> shift) & (2**width - 1) for shift in range(0, 8, width)]
    return np.concatenate(fields, axis=2).reshape(len(data), -1)


def _groups(codes: Array, scales: Array, biases: Array) -> Groups:
    return Groups(codes.reshape(len(codes), scales.shape[1], -1), scales, biases)


def _five_bits(data: Array) -> Array:
    return _fields(data[:, 4:], 4, 16) | (_fields(data[:, :4], 1, 1) << 4)  # type: ignore[no-any-return]


def _centred(codes: Array, scales: Array, zero: int) -> Groups:
    return _groups(codes, scales, scales * -zero)


def _k_groups(blocks: Array, codes: Array) -> Groups:
    """Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minimums in twelve bytes."""
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.concatenate([first & 63, (rest & 15) | (first >> 6 << 4)], axis=1).astype(np.float32)
    minimums = np.concatenate([second & 63, (rest >> 4) | (second >> 6 << 4)], axis=1).astype(np.float32)
    return _groups(codes, scales * _half(blocks, 0), -minimums * _half(blocks, 2))


def _q2_k(blocks: Array) -> Groups:
    scales, minimums = (blocks[:, :16] & 15).astype(np.float32), (blocks[:, :16] >> 4).astype(np.float32)
    return _groups(_fields(blocks[:, 16:80], 2, 32), scales * _half(blocks, 80), -minimums * _half(blocks, 82))


def q3_k_units(blocks: Array) -> Array:
    """The number of which each of a block's scales is a multiple, from -32 to 31."""
    return _half(blocks, 108)


def _q3_k(blocks: Array) -> Groups:
    codes = _fields(blocks[:, 32:96], 2, 32) | (_fields(blocks[:, :32], 1, 32) << 2)
    multiples = _fields(blocks[:, 96:104], 4, 8) | (_fields(blocks[:, 104:108], 2, 4) << 4)
    return _centred(codes, (multiples.astype(np.float32) - 32) * q3_k_units(blocks), 4)


def _q5_k(blocks: Array) -> Groups:
    return _k_groups(blocks, _fields(blocks[:, 48:], 4, 32) | (_fields(blocks[:, 16:48], 1, 32) << 4))


def _q6_k(blocks: Array) -> Groups:
    codes = _fields(blocks[:, :128], 4, 64) | (_fields(blocks[:, 128:192], 2, 32) << 4)
    return _centred(codes, blocks[:, 192:208].view(np.int8).astype(np.float32) * _half(blocks, 208), 32)


DECODERS: dict[str, Callable[[Array], Groups]] = {
    "Q4_0": lambda blocks: _centred(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), 8),
    "Q4_1": lambda blocks: _groups(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), _half(blocks, 2)),
    "Q5_0": lambda blocks: _centred(_five_bits(blocks[:, 2:]), _half(blocks, 0), 16),
    "Q5_1": lambda blocks: _groups(_five_bits(blocks[:, 4:]), _half(blocks, 0), _half(blocks, 2)),
    "Q8_0": lambda blocks: _centred(blocks[:, 2:] ^ 128, _half(blocks, 0), 128),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _k_groups(blocks, _fields(blocks[:, 16:], 4, 32)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
}


def split_mlx_blocks(blocks: Array, stored: StoredType) -> tuple[Array, Array]:
    """The packed codes, and the bytes of the scale and bias, of groups that MLX quantised."""
    assert stored.form
    size = stored.block * stored.form.bits // 8
    return blocks[:, :size], blocks[:, size:]


def _mlx_affine(blocks: Array, stored: StoredType) -> Groups:
    assert stored.form and stored.scale_type
    packed, scaling = split_mlx_blocks(blocks, stored)
    bits = _fields(packed, 1, 1).reshape(len(blocks), stored.block, -1)
    codes = bits[..., 0]
    for place in range(1, stored.form.bits):
        codes = codes | (bits[..., place] << place)
    scaling = widen(scaling, stored.scale_type)
    return _groups(codes, scaling[:, :1], scaling[:, 1:])


def _small_floats(exponent_bits: int, mantissa_bits: int) -> Array:
    """The value of each code of e2m1 or e4m3."""
    exponents, mantissas = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = ((exponents > 0) + mantissas / 2**mantissa_bits) * 2.0 ** (np.maximum(exponents, 1) - bias)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _mlx_floating(blocks: Array, stored: StoredType) -> Array:
    """The weights of mxfp4, nvfp4 or mxfp8 groups."""
    assert stored.form
    packed, scales = split_mlx_blocks(blocks, stored)
    values = _small_floats(2, 1)[_fields(packed, 4, 1)] if stored.form.bits == 4 else _small_floats(4, 3)[packed]
    factors = _small_floats(4, 3)[scales] if stored.form == NVFP4 else np.exp2(scales.astype(np.float32) - 127)
    return np.asarray(values * factors)


def decode(data: Array, stored: StoredType) -> Array:
    """Bytes [n, whole blocks] as float32 weights [n, weights]."""
    if stored.block == 1:
        return widen(data, stored)
    blocks = data.reshape(-1, stored.size)
    if stored.scale_type and stored.form:
        weights = (
            _mlx_affine(blocks, stored).weights() if isinstance(stored.form, Affine) else _mlx_floating(blocks, stored)
        )
    elif stored.name in DECODERS:
        weights = DECODERS[stored.name](blocks).weights()
    else:
        import gguf

        weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[stored.name])
    return weights.reshape(len(data), -1)
