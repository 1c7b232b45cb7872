"""Reading the words and scales of a packed matrix."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_run.quant.forms import DENSE, NVFP4, Affine, Form
from mlx_run.quant.jit.numbers import small_float, widen
from mlx_run.quant.jit.values import BF16, F16, F32, I32, U8, U32, Type, Value, fma, maximum
from mlx_run.quant.packed import Packed

NUMBER_TYPES = {mx.float32: F32, mx.float16: F16, mx.bfloat16: BF16}


def bits_from(words: list[Value], first_bit: int, bits: int) -> Value:
    """At least `bits` bits of a little-endian stream of uint32."""
    index, shift = divmod(first_bit, 32)
    low = words[index] >> shift
    return low | (words[index + 1] << (32 - shift)) if shift + bits > 32 else low


@dataclass(frozen=True)
class Layout:
    form: Form
    number: Type
    """Of the scales and biases, or of dense values."""

    @classmethod
    def of(cls, weight: Packed) -> "Layout":
        numbers = weight.arrays[-1]
        return cls(weight.form, NUMBER_TYPES.get(numbers.dtype, U8))

    @property
    def bits(self) -> int:
        return self.form.bits or self.number.bits

    @property
    def unit(self) -> int:
        """A small number of weights that fill whole words and share a scale."""
        return 16 if self.form == DENSE else min(self.form.group, 32)

    @property
    def unit_words(self) -> int:
        return self.unit * self.bits // 32

    @property
    def scaling_arrays(self) -> int:
        return len(self.form.widths(0, mx.float32)) - 1

    def scale(self, stored: Value) -> Value:
        """A scale or a bias as float32."""
        if isinstance(self.form, Affine):
            return widen(stored)
        if self.form == NVFP4:
            return small_float(stored.to(U32), 4, 3)
        return maximum(stored.to(U32) << 23, 1 << 22).view(F32)  # a power of two, from 2**-127

    def weight(self, words: list[Value], index: int, scaling: list[Value]) -> Value:
        """One weight of a unit, as float32."""
        code = bits_from(words, index * self.bits, self.bits) & (2**self.bits - 1)
        if self.form == DENSE:
            return code.view(F32) if self.number == F32 else widen(code.to(self.number))
        if isinstance(self.form, Affine):
            return fma(code.view(I32).to(F32), *scaling)
        return (small_float(code, 2, 1) if self.bits == 4 else small_float(code, 4, 3)) * scaling[0]
