"""The IQ1, IQ2 and IQ3 types, whose blocks hold indices into a grid of 4 or 8 weights, as a code for each weight."""

from collections.abc import Callable
from functools import cache

import numpy as np

from mlx_run.quant.files.decoders import Array
from mlx_run.quant.repack.bits import column, fields, join

Spelled = tuple[Array, Array, Array]
"""A byte for each weight's code, the units, and each group's s, whose scale is 2s + 1."""


@cache
def _grid(name: str) -> Array:
    """Each entry is a word with a byte for each weight: the rank of its value among the grid's few."""
    import gguf

    source = getattr(gguf.quants, name)
    source.init_grid()
    ranks: Array = np.searchsorted(source.grid_map, source.grid[0, 0]).astype(np.uint8)
    return ranks.view(f"u{ranks.shape[1]}").ravel()


@cache
def _sign_words(bit: int, with_parity: bool) -> Array:
    """For each byte of signs, a word with that bit set in the byte of each negative weight."""
    signs = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    if with_parity:  # seven signs are stored, and the eighth makes the count even
        signs[:, 7] = signs[:, :7].sum(axis=1) % 2
    return (signs << bit).view(np.uint64).ravel()


def _codes(name: str, indices: Array, signs: Array, with_parity: bool = False) -> Array:
    sign_words = _sign_words(3 if name.startswith("IQ3") else 2, with_parity)
    return _grid(name).take(indices).view(np.uint64) | sign_words.take(signs)


def _split(words: Array, bits: int) -> Array:
    """The lowest four fields of each word, as bytes."""
    parts = (((words >> bits * i) & 2**bits - 1).astype(np.uint8).reshape(-1, 1) for i in range(4))
    return join(*parts).reshape(len(words), -1)


def _indices(low_bytes: Array, high_bits: Array) -> Array:
    return low_bytes | high_bits.astype(np.uint16) << 8  # type: ignore[no-any-return]


def _iq2_xxs(blocks: Array) -> Spelled:
    words = column(blocks, 2, 64, np.uint32)
    indices, rest = words[:, ::2].copy().view(np.uint8), words[:, 1::2].copy()
    return _codes("IQ2_XXS", indices, _split(rest, 7), True), blocks[:, :2], rest >> 28


def _iq2_xs(blocks: Array) -> Spelled:
    words = column(blocks, 2, 64, np.uint16)
    return _codes("IQ2_XS", words & 511, words >> 9, True), blocks[:, :2], fields(blocks[:, 66:], 4, 1)


def _iq2_s(blocks: Array) -> Spelled:
    indices = _indices(column(blocks, 2, 32), fields(blocks[:, 66:74], 2, 1))
    return _codes("IQ2_S", indices, column(blocks, 34, 32)), blocks[:, :2], fields(blocks[:, 74:], 4, 1)


def _iq3_xxs(blocks: Array) -> Spelled:
    rest = column(blocks, 66, 32, np.uint32)
    return _codes("IQ3_XXS", column(blocks, 2, 64), _split(rest, 7), True), blocks[:, :2], rest >> 28


def _iq3_s(blocks: Array) -> Spelled:
    high_bits = np.unpackbits(column(blocks, 66, 8), bitorder="little").reshape(len(blocks), -1)
    indices = _indices(column(blocks, 2, 64), high_bits)
    return _codes("IQ3_S", indices, column(blocks, 74, 32)), blocks[:, :2], fields(blocks[:, 106:], 4, 1)


def _iq1_s(blocks: Array) -> Spelled:
    """The sign is that of an eighth which is added to each of a group's weights."""
    rest = column(blocks, 34, 16, np.uint16)
    indices, signs = _indices(column(blocks, 2, 32), _split(rest, 3)), (rest >> 15).repeat(4, axis=1) * 255
    return _codes("IQ1_S", indices, signs), blocks[:, :2], rest >> 12 & 7


def _iq1_m(blocks: Array) -> Spelled:
    rest, words = fields(blocks[:, 32:48], 4, 1), column(blocks, 48, 8, np.uint16)
    units = np.bitwise_or.reduce([words[:, i : i + 1] >> 12 << 4 * i for i in range(4)])
    return _codes("IQ1_S", _indices(column(blocks, 0, 32), rest & 7), (rest >> 3) * 255), units, _split(words, 3)


SPELLERS: dict[str, Callable[[Array], Spelled]] = {
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
}
