"""The table of GGUF types that keep their own bits. The loader, the twin here, Metal and the CPU all read it."""

from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx

from mlx_run.quant.forms import NVFP4, Affine, Arrays, Form, MlxForm


class Plane(NamedTuple):
    """Some bits of each code of a block. Each `run` of bytes gives its lowest `bits` first, then the next ones."""

    bits: int
    run: int

    def place(self, weight: int) -> tuple[int, int]:
        """The byte of the plane that holds these bits of a block's weight, and their shift in it."""
        runs_before, within = divmod(weight, self.run * 8 // self.bits)
        field, byte = divmod(within, self.run)
        return runs_before * self.run + byte, field * self.bits


@dataclass(frozen=True)
class Planes(Form):
    """weight = unit * scale * value(code) - second unit * minimum, with nothing rounded. A row has three arrays:

    codes, uint32:   for each block, its planes in turn, the one with the code's lowest bits first.
    units, float16:  for each block, its unit and then, if there are minimums, their unit.
    scales:          one number of `scale_bits` for each group. With minimums it is unsigned, and its low half is the
                     scale and its high half the minimum; without, it is an int8. With 0 bits there is no such array.
    """

    name: str
    planes: tuple[Plane, ...]
    group: int
    wider: MlxForm
    """What stands in for it where MLX's kernels must run, and in an MLX folder."""
    zero: int = 0
    table: tuple[float, ...] = ()
    """The value of each code. Without a table, that is the code less `zero`."""
    has_minimums: bool = False
    scale_bits: int = 8
    block: int = 256

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", sum(plane.bits for plane in self.planes))

    def __str__(self) -> str:
        return f"{self.name} planes"

    @property
    def wider_is_exact(self) -> bool:
        """Whether `wider` holds the same codes, and only rounds scales to the model's type."""
        return self.wider == Affine(self.bits, self.group) and not self.table

    def widths(self, columns: int, dtype: mx.Dtype) -> list[tuple[int, mx.Dtype]]:
        widths = [(columns * self.bits // 32, mx.uint32), (columns // self.block * (1 + self.has_minimums), mx.float16)]
        scale_type = {8: mx.uint8, 16: mx.uint16}[self.scale_bits] if self.has_minimums else mx.int8
        return [*widths, (columns // self.group, scale_type)] if self.scale_bits else widths

    def codes(self, words: mx.array) -> mx.array:
        """uint8 [blocks, block]"""
        data, start, below = words.view(mx.uint8).reshape(-1, self.block * self.bits // 8), 0, 0
        codes = mx.array(0, mx.uint8)
        for bits, run in self.planes:
            size = self.block * bits // 8
            runs = data[:, start : start + size].reshape(-1, 1, run)
            fields = (runs >> mx.arange(0, 8, bits, dtype=mx.uint8)[:, None]) & (2**bits - 1)
            codes, start, below = codes | (fields.reshape(-1, self.block) << below), start + size, below + bits
        return codes

    def scaling(self, arrays: Arrays) -> tuple[mx.array, mx.array | None]:
        """What each group's values are multiplied by, and what is then added: float32 [blocks, groups]."""
        units = arrays[1].astype(mx.float32).reshape(-1, 1 + self.has_minimums)
        if not self.scale_bits:
            return units, None
        scales, half = arrays[2].reshape(units.shape[0], -1), self.scale_bits // 2
        if not self.has_minimums:
            return units * scales, None
        return units[:, :1] * (scales & (2**half - 1)), -units[:, 1:] * (scales >> half)

    def decode(self, arrays: Arrays) -> mx.array:
        scales, biases = self.scaling(arrays)
        codes = self.codes(arrays[0]).reshape(*scales.shape, -1)
        values = mx.array(self.table, mx.float32)[codes] if self.table else codes.astype(mx.float32) - self.zero
        weights = values * scales[..., None]
        return (weights if biases is None else weights + biases[..., None]).reshape(*arrays[0].shape[:-1], -1)


def _signed(*sizes: float) -> tuple[float, ...]:
    """A code's highest bit is its sign."""
    return (*sizes, *(-size for size in sizes))


_NIBBLES, _THREE_BITS = (Plane(4, 16),), (Plane(2, 32), Plane(1, 32))
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ2 = _signed(8 / 8, 25 / 8, 43 / 8, 0)
_IQ1 = (-7 / 8, 1 / 8, 9 / 8, 0, -9 / 8, -1 / 8, 7 / 8, 0)

PLANES = {
    form.name: form
    for form in (
        Planes("Q2_K", (Plane(2, 32),), 16, Affine(4, 64), has_minimums=True),
        Planes("Q3_K", _THREE_BITS, 16, NVFP4, zero=4),
        Planes("Q4_K", (Plane(4, 32),), 32, Affine(4, 32), has_minimums=True, scale_bits=16),
        Planes("Q5_K", (Plane(4, 32), Plane(1, 32)), 32, Affine(5, 32), has_minimums=True, scale_bits=16),
        Planes("Q6_K", (Plane(4, 64), Plane(2, 32)), 16, Affine(8, 64), zero=32),
        Planes("IQ4_NL", _NIBBLES, 32, Affine(6, 64), table=_IQ4, scale_bits=0, block=32),
        Planes("IQ4_XS", _NIBBLES, 32, Affine(6, 64), table=_IQ4),
        # Files store these as indices into grids of 4 or 8 weights, which the loader spells out.
        Planes("IQ3_S", _NIBBLES, 32, Affine(5, 64), table=_signed(1, 3, 5, 7, 9, 11, 13, 15)),
        Planes("IQ3_XXS", _NIBBLES, 32, Affine(5, 64), table=_signed(1, 3, 5, 7, 9, 11, 13, 15.5)),
        Planes("IQ2_XXS", _THREE_BITS, 32, Affine(4, 64), table=_IQ2),
        Planes("IQ2_XS", _THREE_BITS, 16, Affine(4, 64), table=_IQ2),
        Planes("IQ2_S", _THREE_BITS, 16, Affine(4, 64), table=_IQ2),
        Planes("IQ1_S", _THREE_BITS, 32, Affine(4, 64), table=_IQ1),
        Planes("IQ1_M", _THREE_BITS, 16, Affine(4, 64), table=_IQ1),
    )
}
