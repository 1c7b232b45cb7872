"""How the rows of each stored type become the arrays of a form, by moving bits. No code is rounded here."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mlx_run.quant.files.decoders import Array, decode, mlx_parts, widen
from mlx_run.quant.files.stored_types import DTYPES, F16, F32, MXFP4_IN_ORDER, StoredType
from mlx_run.quant.forms import DENSE, Form
from mlx_run.quant.planes import Planes
from mlx_run.quant.repack.bits import column, fields, join, narrow, plane, stream
from mlx_run.quant.repack.grids import SPELLERS

Parts = Sequence[Sequence[Array]]
"""For each array of a form, the pieces [n, ...] that lie side by side in it."""
Recipe = Callable[[Array], Parts]


def _k_scales(blocks: Array) -> Array:
    """Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minimums in twelve bytes."""
    scales, minimums, rest = (column(blocks, start, 4, np.uint32) for start in (4, 8, 12))
    scales, minimums = (
        join(word & 0x3F3F3F3F, (low & 0x0F0F0F0F) | (word >> 2 & 0x30303030))
        for word, low in ((scales, rest), (minimums, rest >> 4))
    )
    return scales | minimums.astype(np.uint16) << 8  # type: ignore[no-any-return]


def _six_bit_scales(low: Array, low_run: int, high: Array, high_run: int) -> Array:
    return (fields(low, 4, low_run) | fields(high, 2, high_run, shift=4)) - 32


# A block's planes, then its units, then its scales.
_PLANE_RECIPES: dict[str, Recipe] = {
    "Q2_K": lambda b: [[b[:, 16:80]], [b[:, 80:]], [b[:, :16]]],
    "Q3_K": lambda b: [
        [b[:, 32:96], b[:, :32]],
        [b[:, 108:]],
        [_six_bit_scales(column(b, 96, 8), 8, column(b, 104, 4), 4)],
    ],
    "Q4_K": lambda b: [[b[:, 16:]], [b[:, :4]], [_k_scales(b)]],
    "Q5_K": lambda b: [[b[:, 48:], b[:, 16:48]], [b[:, :4]], [_k_scales(b)]],
    "Q6_K": lambda b: [[b[:, :192]], [b[:, 208:]], [b[:, 192:208]]],
    "IQ4_NL": lambda b: [[b[:, 2:]], [b[:, :2]]],
    "IQ4_XS": lambda b: [[b[:, 8:]], [b[:, :2]], [_six_bit_scales(column(b, 4, 4), 1, column(b, 2, 2), 1)]],
}


def _from_grid(form: Planes, blocks: Array) -> Parts:
    codes, units, scales = SPELLERS[form.name](blocks)
    planes = [plane(codes, *each, shift) for each, shift in zip(form.planes, (0, form.planes[0].bits), strict=False)]
    return [planes, [units], [2 * scales.astype(np.uint8) + 1]]


def _half(blocks: Array, start: int) -> Array:
    return widen(column(blocks, start, 2), F16)


def _nibbles(blocks: Array, start: int, run: int = 16) -> Array:
    return fields(column(blocks, start, blocks.shape[1] - start), 4, run)


def _five_bits(blocks: Array, start: int) -> Array:
    high = np.unpackbits(column(blocks, start, 4), bitorder="little").reshape(len(blocks), -1)
    return _nibbles(blocks, start + 4) | high * 16


def _centred(blocks: Array, codes: Array, zero: int) -> tuple[Array, Array, Array]:
    return codes, (scales := _half(blocks, 0)), scales * -zero


def _k_groups(blocks: Array, codes: Array) -> tuple[Array, Array, Array]:
    both = _k_scales(blocks)
    return codes, (both & 255) * _half(blocks, 0).repeat(8, 1), (both >> 8) * (-_half(blocks, 2)).repeat(8, 1)


# A byte for each code, and each group's scale and bias in float32.
_AFFINE_GROUPS: dict[str, Callable[[Array], tuple[Array, Array, Array]]] = {
    "Q4_0": lambda b: _centred(b, _nibbles(b, 2), 8),
    "Q4_1": lambda b: (_nibbles(b, 4), _half(b, 0), _half(b, 2)),
    "Q5_0": lambda b: _centred(b, _five_bits(b, 2), 16),
    "Q5_1": lambda b: (_five_bits(b, 4), _half(b, 0), _half(b, 2)),
    "Q8_0": lambda b: _centred(b, column(b, 2, 32) ^ 128, 128),
    "Q4_K": lambda b: _k_groups(b, _nibbles(b, 16, 32)),
    "Q5_K": lambda b: _k_groups(b, _nibbles(b, 48, 32) | fields(column(b, 16, 32), 1, 32, shift=4)),
}

_MXFP4_RECIPES: dict[str, Recipe] = {
    "MXFP4": lambda b: [[stream(_nibbles(b, 1), 4)], [b[:, :1]]],
    MXFP4_IN_ORDER.name: lambda b: [[b[:, 1:]], [b[:, :1]]],
}


def _to_affine(stored: StoredType, bits: int, number_type: StoredType, blocks: Array) -> Parts:
    codes, *scaling = _AFFINE_GROUPS[stored.name](blocks)
    return [[codes if bits == 8 else stream(codes, bits)], *([narrow(each, number_type)] for each in scaling)]


def _from_mlx(stored: StoredType, number_type: StoredType, rows: Array) -> Parts:
    codes, *scaling = mlx_parts(rows, stored)
    if stored.scale_type in DTYPES and stored.scale_type != number_type:
        scaling = [narrow(widen(part, stored.scale_type), number_type) for part in scaling]
    return [[codes], *([part] for part in scaling)]


def recipe(stored: StoredType, form: Form, number_type: StoredType) -> Recipe | None:
    """What takes bytes [rows, n] to the form, with scales or dense values as `number_type`. None if that rounds."""
    if stored.block == 1:
        return (lambda rows: [[rows]]) if (form, number_type) == exact_form(stored) else None
    if stored.scale_type:
        return partial(_from_mlx, stored, number_type) if form == stored.form else None
    if stored.planes and form == stored.planes:
        by_block = _PLANE_RECIPES.get(stored.name) or partial(_from_grid, stored.planes)
    elif form == stored.form and stored.name in _MXFP4_RECIPES:
        by_block = _MXFP4_RECIPES[stored.name]
    elif form == stored.form and stored.name in _AFFINE_GROUPS:
        by_block = partial(_to_affine, stored, form.bits, number_type)
    elif (form, number_type) == exact_form(stored) == (DENSE, F32):
        return lambda rows: [[decode(rows, stored)]]
    else:
        return None
    return lambda rows: by_block(rows.reshape(-1, stored.size))


def exact_form(stored: StoredType) -> tuple[Form, StoredType]:
    """A form and number type that hold the stored weights exactly, and to which there is a recipe."""
    if stored.block == 1:
        return DENSE, stored if stored in DTYPES else F32
    keeps_codes = stored.scale_type or stored.name in _AFFINE_GROUPS or stored.name in _MXFP4_RECIPES
    return stored.planes or (keeps_codes and stored.form) or DENSE, F32
