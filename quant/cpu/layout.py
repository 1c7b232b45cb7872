"""Reading any form: a span of a row at a time, with a unit of consecutive weights in each lane."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import mlx.core as mx

from mlx_run.quant.cpu.shuffles import look_up_bytes, rotated, spread, words_at
from mlx_run.quant.forms import DENSE, MXFP8, NVFP4, Affine, Floating, Form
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
    U8,
    U16,
    U32,
    Pointer,
    Value,
    call,
    fma,
    maximum,
    minimum,
)
from mlx_run.quant.jit.vectors import Whole, prefetch, unzip
from mlx_run.quant.packed import Packed
from mlx_run.quant.planes import Planes

NUMBER_TYPES = {mx.float32: F32, mx.float16: F16, mx.bfloat16: BF16}

_EACH_BYTE = 0x01010101
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_SPARE_WEIGHTS = 64  # the loads of a span may reach this far past it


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
        layout = {Planes: PlaneLayout, Affine: AffineLayout, Floating: FloatingLayout}.get(type(weight.form), Layout)
        return layout(weight.form, weight.arrays[-1].dtype)

    @property
    def unit(self) -> int:
        return 16 if self.form == DENSE else 32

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
        lanes, count = span_lanes(target().lanes), self.unit * (self.form.bits or 8 * self.dtype.size) // 32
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
        return (words[word] >> (place * bits)) & ((2**bits - 1) * _EACH_BYTE)

    def scaling(self, arrays: list[Pointer]) -> list[Value]:
        """The scale of each part, and then any biases."""
        return []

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
        codes, below = U32(0), 0
        for plane, (bits, _) in enumerate(self.form.planes):
            moved = rotated(words[8 * plane + step], self._places(plane, step)[1], below)
            codes, below = codes | (moved & ((2**bits - 1 << below) * _EACH_BYTE)), below + bits
        return codes

    def scaling(self, arrays: list[Pointer]) -> list[Value]:
        form, count, half = self.form, 1 + self.form.has_minimums, self.form.scale_bits // 2
        units = [self._by_lane(arrays[0].view(F16), form.block, count, first) for first in range(count)]
        if not form.scale_bits:
            return units
        words = self._group_words(arrays[1], form.scale_bits)
        if not form.has_minimums:
            return [units[0] * (word.view(I32) >> 24).to(F32) for word in words]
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

    def prefetch(self, first: Value, once: bool = False) -> None:
        for array, start, size in zip(
            self.arrays, self.layout.nbytes(first), self.layout.nbytes(self.span), strict=False
        ):
            prefetch(array + start, size, once)

    def read(self, first: Value) -> "Span":
        """A row's last span goes on into the next row, and meets zeros there. The stack's last one is copied."""
        layout = self.layout
        pairs = zip(self.arrays, layout.nbytes(first), strict=False)
        starts = [Variable(Value(ADDRESS, (array + start).name)) for array, start in pairs]
        with when(call("llvm.expect", BOOL, first + (self.span + _SPARE_WEIGHTS) > self.size, BOOL(0))):
            left = layout.nbytes(minimum(self.size - first, self.span))
            for start, size, room in zip(starts, left, layout.nbytes(2 * self.span), strict=True):
                padded = stack(U8 * room)
                padded[0] = 0
                call("llvm.memcpy", None, padded, start.value, size, BOOL(0))
                start.value = Value(ADDRESS, padded.name)
        codes, *scaling = (Pointer(U8, start.value.name) for start in starts)
        return Span(layout, layout.words(codes), layout.scaling(scaling))


@dataclass(frozen=True)
class Span:
    layout: Layout
    words: list[Value]
    scaling: list[Value]

    def bytes(self, step: int) -> Value:
        codes, table = self.layout.codes(self.words, step), self.layout.table
        return codes if table == list(range(len(table))) else look_up_bytes(table, codes)

    def weight(self, index: int) -> Value:
        """One of each unit, as float32."""
        layout = self.layout
        if layout.form == DENSE:
            word, place = divmod(index * layout.dtype.size, 4)
            number = NUMBER_TYPES[layout.dtype]
            return self.words[word].view(F32) if number == F32 else widen((self.words[word] >> 8 * place).to(number))
        step, place = divmod(layout.order.index(index), 4)
        byte, part = (self.bytes(step) >> 8 * place) & 255, index * layout.parts // layout.unit
        value = small_float(byte, 4, 3) if layout.form == MXFP8 else (byte.view(I32) - layout.offset).to(F32)
        scale = self.scaling[part] * layout.fraction
        return fma(value, scale, self.scaling[layout.parts + part]) if layout.has_biases else value * scale
