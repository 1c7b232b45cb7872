"""Reading any form: a span of a row at a time, with a unit of weights in each lane."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx

from mlx_run.quant.cpu.shuffles import EACH_BYTE, field, look_up_bytes, spread, words_at
from mlx_run.quant.forms import MXFP8, NVFP4, Affine, Dense, Floating, Form
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, stack, when
from mlx_run.quant.jit.numbers import small_float, widen
from mlx_run.quant.jit.values import (
    ADDRESS,
    BF16,
    BOOL,
    F16,
    F32,
    I32,
    I64,
    U8,
    U16,
    U32,
    Index,
    Pointer,
    Value,
    call,
    fma,
    maximum,
)
from mlx_run.quant.jit.vectors import Whole, prefetch, unzip
from mlx_run.quant.packed import Packed
from mlx_run.quant.planes import Planes

NUMBER_TYPES = {mx.float32: F32, mx.float16: F16, mx.bfloat16: BF16}

_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_SPARE_WEIGHTS = 256  # the loads of a span may reach this far past it


class Span(NamedTuple):
    words: list[Value]
    scaling: list[Value]


def span_lanes(lanes: int) -> int:
    """A span holds whole blocks, even if that takes two registers."""
    return max(lanes, 8)


@dataclass(frozen=True)
class Layout:
    """A quantised weight is (byte - `offset`) * `fraction` * scale + bias, where the byte stands for its code."""

    form: Form
    dtype: mx.Dtype
    """Of the scales and biases, or of dense values."""

    @staticmethod
    def of(weight: Packed) -> "Layout":
        layout = {Dense: DenseLayout, Affine: AffineLayout, Floating: FloatingLayout, Planes: PlaneLayout}
        return layout[type(weight.form)](weight.form, weight.arrays[-1].dtype)

    unit = 32
    is_consecutive = True
    """Whether a unit's weights are. Otherwise the lanes take the span's weights in turn."""

    @property
    def parts(self) -> int:
        """Groups in a unit."""
        return max(1, self.unit // (self.form.group or self.unit))

    @property
    def has_biases(self) -> bool:
        return False

    @property
    def values(self) -> list[float]:
        """Of each code."""
        return list(range(2**self.form.bits))

    @cached_property
    def fraction(self) -> float:
        return 1 / max(Fraction(value).denominator for value in self.values)

    @cached_property
    def offset(self) -> int:
        return -round(min(self.values) / self.fraction)

    @cached_property
    def table(self) -> list[int]:
        """The byte for each code."""
        return [round(value / self.fraction) + self.offset for value in self.values]

    @property
    def order(self) -> list[int]:
        """The weights of a unit as `codes` gives them, four at each step."""
        apart = 1 if 8 % self.form.bits else 8 // self.form.bits
        return [(step // apart * 4 + byte) * apart + step % apart for step in range(8) for byte in range(4)]

    def nbytes(self, weights: Whole) -> list[Whole]:
        """What so many weights take in each array."""
        shares = [Fraction(width * dtype.size, 256) for width, dtype in self.form.widths(256, self.dtype)]
        return [weights * share.numerator // share.denominator for share in shares]

    def words(self, codes: Pointer) -> list[Value]:
        lanes, count = span_lanes(target().lanes), self.unit * self.form.bits // 32
        if count % 4 and target().has_avx512:
            return unzip([codes.view(U32 * lanes)[i] for i in range(count)])
        fours = (words_at(codes, [lane * count + first for lane in range(lanes)]) for first in range(0, count, 4))
        return [word for four in fours for word in four][:count]

    def codes(self, words: list[Value], step: int) -> Value:
        """Four in each lane, a byte each."""
        bits = self.form.bits
        if 8 % bits:
            index, shift = divmod(4 * bits * step, 32)
            low = words[index] >> shift
            return spread(low | (words[index + 1] << (32 - shift)) if shift + 4 * bits > 32 else low, bits)
        word, place = divmod(step, 8 // bits)
        return (words[word] >> (place * bits)) & (((1 << bits) - 1) * EACH_BYTE)

    def scaling(self, arrays: list[Pointer]) -> list[Value]:
        """The scale of each part, and then any biases."""
        return []

    def bytes(self, span: Span, step: int) -> Value:
        codes = self.codes(span.words, step)
        return codes if self.table == list(range(len(self.table))) else look_up_bytes(self.table, codes)

    def weight(self, span: Span, index: int) -> Value:
        """One of each unit, as float32."""
        (step, place), part = divmod(self.order.index(index), 4), index * self.parts // self.unit
        byte, scale = (self.bytes(span, step) >> 8 * place) & 255, span.scaling[part] * self.fraction
        value = small_float(byte, 4, 3) if self.form == MXFP8 else (byte.view(I32) - self.offset).to(F32)
        return fma(value, scale, span.scaling[self.parts + part]) if self.has_biases else value * scale

    def _by_lane(self, array: Pointer, weights: int, stride: int = 1, first: int = 0) -> Value:
        """Each lane's element of an array that has `stride` of them for so many weights."""
        lanes = span_lanes(target().lanes)
        loaded = array.load(lanes * self.unit // weights * stride)
        wide = loaded if loaded.type.kind == "unsigned" else widen(loaded)
        return wide.pick(lane * self.unit // weights * stride + first for lane in range(lanes))

    def _group_words(self, array: Pointer, bits: int) -> list[Value]:
        """For each part, its number of so many bits, at the top of a word."""
        both = self._by_lane(array.view(U16 if bits * self.parts == 16 else U8), self.unit).to(U32)
        return [both << (32 - bits * (part + 1)) for part in range(self.parts)]


class DenseLayout(Layout):
    unit, is_consecutive = 16, False

    def words(self, codes: Pointer) -> list[Value]:
        numbers = codes.view(NUMBER_TYPES[self.dtype] * span_lanes(target().lanes))
        return [numbers[i] for i in range(self.unit)]

    def weight(self, span: Span, index: int) -> Value:
        return widen(span.words[index])


class AffineLayout(Layout):
    @property
    def has_biases(self) -> bool:
        return True

    def scaling(self, arrays: list[Pointer]) -> list[Value]:
        return [self._by_lane(array.view(NUMBER_TYPES[self.dtype]), self.form.group) for array in arrays]


class FloatingLayout(Layout):
    @property
    def values(self) -> list[float]:
        return _E2M1 if self.form.bits == 4 else super().values

    def scaling(self, arrays: list[Pointer]) -> list[Value]:
        stored = [word >> 24 for word in self._group_words(arrays[0], 8)]
        if self.form == NVFP4:
            return [small_float(each, 4, 3) for each in stored]
        return [maximum(each << 23, 1 << 22).view(F32) for each in stored]  # a power of two, from 2**-127


class PlaneLayout(Layout):
    form: Planes

    @property
    def has_biases(self) -> bool:
        return self.form.has_minimums

    @property
    def values(self) -> list[float]:
        return list(self.form.table) or [code - self.form.zero for code in super().values]

    @property
    def order(self) -> list[int]:
        return list(range(self.unit))

    @property
    def _stays_shifted(self) -> bool:
        """If a lane's codes all lie at one shift, dividing its scale is cheaper. Only VNNI takes bytes so large."""
        return target().has_vnni and self.form.has_minimums and len(self.form.planes) == 1

    def _places(self, plane: int, step: int) -> tuple[list[int], list[int]]:
        """For each lane, the word of the span that has this plane's bits for the step, and their shift."""
        form, words, shifts = self.form, [], []
        start = form.block * sum(each.bits for each in form.planes[:plane]) // 8
        for lane in range(span_lanes(target().lanes)):
            block, weight = divmod(lane * self.unit + 4 * step, form.block)
            byte, shift = form.planes[plane].place(weight)
            words.append((block * form.block * form.bits // 8 + start + byte) // 4)
            shifts.append(shift)
        return words, shifts

    def words(self, codes: Pointer) -> list[Value]:
        planes = range(len(self.form.planes))
        return [word for plane in planes for step in (0, 4) for word in words_at(codes, self._places(plane, step)[0])]

    def codes(self, words: list[Value], step: int) -> Value:
        if self._stays_shifted:
            return words[step] & U32.of((2**self.form.bits - 1 << shift) * EACH_BYTE for shift in self._places(0, 0)[1])
        codes, below = U32(0), 0
        for plane, (bits, _) in enumerate(self.form.planes):
            codes |= field(words[8 * plane + step], bits, self._places(plane, step)[1], below)
            below += bits
        return codes

    def scaling(self, arrays: list[Pointer]) -> list[Value]:
        form, count, half = self.form, 1 + self.form.has_minimums, self.form.scale_bits // 2
        units = [self._by_lane(arrays[0].view(F16), form.block, count, first) for first in range(count)]
        if not form.scale_bits:
            return units
        words = self._group_words(arrays[1], form.scale_bits)
        if not form.has_minimums:
            return [units[0] * (word.view(I32) >> 24).to(F32) for word in words]
        if self._stays_shifted:
            units[0] *= F32.of(2.0**-shift for shift in self._places(0, 0)[1])
        scales = [units[0] * (word << half >> (32 - half)).view(I32).to(F32) for word in words]
        return scales + [-(units[1] * (word >> (32 - half)).view(I32).to(F32)) for word in words]


@dataclass(frozen=True)
class Weights:
    """A kernel's view of a whole stack. Its weights are counted from the first, through all rows."""

    layout: Layout
    arrays: list[Pointer]
    size: Value

    @property
    def span(self) -> int:
        return span_lanes(target().lanes) * self.layout.unit

    def at(self, first: Value) -> "Weights":
        """Those from the given one on."""
        starts = zip(self.arrays, self.layout.nbytes(first), strict=False)
        return Weights(self.layout, [array + start for array, start in starts], self.size - first)

    def padded(self, count: int) -> "Weights":
        """These, or near the stack's end a copy, of which so many can be read.

        So no load needs a mask: a row's last span goes on into the next row, and meets zeros there.
        """
        starts, rooms = (
            [Variable(Value(ADDRESS, a.name)) for a in self.arrays],
            self.layout.nbytes(count + _SPARE_WEIGHTS),
        )
        with when(call("llvm.expect", BOOL, self.size < count + _SPARE_WEIGHTS, BOOL(0))):
            for start, size, room in zip(starts, self.layout.nbytes(self.size), rooms, strict=True):
                call("llvm.memset", None, copy := stack(U8, room), U8(0), I64(room), BOOL(0))
                call("llvm.memcpy", None, copy, start.value, size, BOOL(0))
                start.value = Value(ADDRESS, copy.name)
        return Weights(self.layout, [Pointer(U8, start.value.name) for start in starts], I64(count))

    def _of_span(self, index: Index) -> list[Pointer]:
        return [array + index * size for array, size in zip(self.arrays, self.layout.nbytes(self.span), strict=True)]

    def prefetch(self, span: Index, once: bool = False) -> None:
        for array, size in zip(self._of_span(span), self.layout.nbytes(self.span), strict=True):
            prefetch(array, size, once)

    def read(self, span: Index) -> Span:
        codes, *scaling = self._of_span(span)
        return Span(self.layout.words(codes), self.layout.scaling(scaling))
