"""The three ways to multiply weights by activations: as float32, as pairs of bfloat16, and as fours of int8.

Each lane holds a unit of weights, and meets a record of a token's activations: a 32-bit operand made from the weights
and a word of the record at each step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from mlx_run.quant.cpu.layout import Layout, bits_from
from mlx_run.quant.forms import DENSE, MXFP8, Affine
from mlx_run.quant.jit.assembly import assign, target
from mlx_run.quant.jit.control import Variable
from mlx_run.quant.jit.numbers import narrow, nearest
from mlx_run.quant.jit.target import Target
from mlx_run.quant.jit.values import BF16, F32, I8, I16, I32, U8, U32, Pointer, Value, call, fma, maximum
from mlx_run.quant.jit.vectors import fold, total

_EACH_BYTE = 0x01010101
# Twice e2m1's values are whole numbers; with this added, none is negative.
_E2M1_OFFSET = 12
_E2M1_BYTES = [_E2M1_OFFSET + sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12)]

Sums = list[list[Variable]]


class Unit(NamedTuple):
    words: list[Value]
    scaling: list[Value]
    """The scale and the bias, as far as the form has them."""


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """In float32, which serves every form and processor."""

    layout: Layout

    @property
    def unit(self) -> int:
        return self.layout.unit

    @property
    def steps(self) -> int:
        """Operands in a unit."""
        return self.unit

    @property
    def record_words(self) -> int:
        return self.steps

    @property
    def run(self) -> int:
        """Consecutive units whose activations are encoded together."""
        return 1

    def encode(self, x: Value) -> list[list[Value]]:
        """The words of each record of a run."""
        return [[x]]

    @contextmanager
    def running(self, sums: Sums, records: list[Pointer]) -> Iterator[Sums]:
        """Gives the sums to which products within one run must be added. The records are any of that run's."""
        yield sums

    def add_products(self, sums: Sums, units: list[Unit], records: list[Pointer]) -> None:
        """Add each record times each unit to `sums` [record][unit]. A record's words may be scalars or vectors."""
        lanes = target().lanes
        partials = [[self.begin(record).stretch(lanes)] * len(units) for record in records]
        for step in range(self.steps):
            operands = [self.operand(*unit, step) for unit in units]
            for record, row in zip(records, partials, strict=True):
                word = record[step].stretch(lanes)
                row[:] = [self.accumulate(*pair, word) for pair in zip(row, operands, strict=True)]
        for record, row, variables in zip(records, partials, sums, strict=True):
            for unit, partial, running in zip(units, row, variables, strict=True):
                running.value = self.finish(running.value, partial, unit.scaling, record)

    def operand(self, words: list[Value], scaling: list[Value], step: int) -> Value:
        return self.layout.weight(words, step, scaling)

    def begin(self, record: Pointer) -> Value:
        return F32(0)

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        return fma(operand, word.view(F32), partial)

    def finish(self, running: Value, partial: Value, scaling: list[Value], record: Pointer) -> Value:
        return running + partial


class PairArithmetic(Arithmetic):
    """For dense bfloat16, with the activations rounded to it."""

    @property
    def steps(self) -> int:
        return self.unit // 2

    def encode(self, x: Value) -> list[list[Value]]:
        return [[narrow(x, BF16).view(U32)]]

    def operand(self, words: list[Value], scaling: list[Value], step: int) -> Value:
        return words[step]

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        a, b = (f"<32 x bfloat> {assign(f'bitcast {pairs} to <32 x bfloat>')}" for pairs in (operand, word))
        return Value(
            partial.type, assign(f"call {partial.type} @llvm.x86.avx512bf16.dpbf16ps.512({partial}, {a}, {b})")
        )


class ByteArithmetic(Arithmetic):
    """Affine codes as they are, times activations rounded to int8 with a scale for each run.

    A record ends with that scale, and with the activations' sum, which the bias multiplies.
    """

    @property
    def steps(self) -> int:
        return self.unit // 4

    @property
    def record_words(self) -> int:
        return self.steps + 2

    @property
    def _codes_in_byte(self) -> int:
        """0 where codes straddle bytes."""
        return 0 if 8 % self.layout.bits else 8 // self.layout.bits

    def encode(self, x: Value) -> list[list[Value]]:
        # Compared as integers, infinity and NaN are the largest, and so reach the output through the scale.
        largest = maximum(fold(abs(x).view(I32), maximum).view(F32), 1e-30)
        codes, scale = nearest(x * (127 / largest)), largest * (1 / 127)
        apart = self._codes_in_byte or 1
        order = [(step // apart * 4 + byte) * apart + step % apart for step in range(self.steps) for byte in range(4)]
        units = (codes.pick(range(start, start + self.unit)) for start in range(0, codes.lanes, self.unit))
        return [[unit.to(I8).pick(order).view(U32), *self._tail(scale, total(unit))] for unit in units]

    def _tail(self, scale: Value, summed: Value) -> list[Value]:
        return [scale, summed.to(F32) * scale]

    def operand(self, words: list[Value], scaling: list[Value], step: int) -> Value:
        bits = self.layout.bits
        if not self._codes_in_byte:
            return _spread(bits_from(words, 4 * bits * step, 4 * bits), bits)
        word, place = divmod(step, self._codes_in_byte)
        return (words[word] >> (place * bits)) & (((1 << bits) - 1) * _EACH_BYTE)

    def begin(self, record: Pointer) -> Value:
        return I32(0)

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        unsigned, signed = operand.view(U8), word.view(I8)
        if target().has_vnni:
            return call(f"llvm.x86.avx512.vpdpbusd.{32 * partial.lanes}", partial.type, partial, unsigned, signed)
        pairs = call(
            _x86("pmaddubs.w" if target().has_avx512 else "pmadd.ub.sw"), I16 * (2 * word.lanes), unsigned, signed
        )
        return partial + call(
            _x86("pmaddw.d" if target().has_avx512 else "pmadd.wd"), partial.type, pairs, pairs.type(1)
        )

    def finish(self, running: Value, partial: Value, scaling: list[Value], record: Pointer) -> Value:
        scale, summed = (record[self.steps + i].view(F32) for i in range(2))
        return fma(scaling[1], summed, fma(partial.to(F32), scaling[0] * scale, running))


class E2m1Arithmetic(ByteArithmetic):
    """For nvfp4 and mxfp4, whose codes are looked up. The record's sum takes the table's offset away again.

    nvfp4's units are so short that a scale of the activations for each would take a sixth of the multiplications.
    """

    @property
    def run(self) -> int:
        return 64 // self.unit

    def _tail(self, scale: Value, summed: Value) -> list[Value]:
        return [scale * 0.5, summed * -_E2M1_OFFSET]

    @contextmanager
    def running(self, sums: Sums, records: list[Pointer]) -> Iterator[Sums]:
        unscaled = [[Variable((F32 * target().lanes)(0)) for _ in row] for row in sums]
        yield unscaled
        for record, row, parts in zip(records, sums, unscaled, strict=True):
            for running, part in zip(row, parts, strict=True):
                running.value = fma(part.value, record[self.steps].view(F32), running.value)

    def operand(self, words: list[Value], scaling: list[Value], step: int) -> Value:
        codes = super().operand(words, scaling, step)
        table = U8.of(_E2M1_BYTES * (codes.lanes // 4))
        return call(_x86("pshuf.b"), table.type, table, codes.view(U8)).view(U32)

    def begin(self, record: Pointer) -> Value:
        return record[self.steps + 1].view(I32)

    def finish(self, running: Value, partial: Value, scaling: list[Value], record: Pointer) -> Value:
        return fma(partial.to(F32), scaling[0], running)


def _spread(four: Value, bits: int) -> Value:
    """Four codes, from the lowest bits of each lane to a byte each."""
    if target().has_avx512 and target().has("avx512vbmi"):
        offsets = U8.of([lane % 2 * 32 + byte * bits for lane in range(four.lanes) for byte in range(4)])
        return (call(_x86("pmultishift.qb"), offsets.type, offsets, four.view(U8)) & ((1 << bits) - 1)).view(U32)
    two, one = (1 << 2 * bits) - 1, ((1 << bits) - 1) * 0x10001
    twos = (four & two) | ((four << (16 - 2 * bits)) & (two << 16))
    return (twos & one) | ((twos << (8 - bits)) & (one << 8))


def _x86(instruction: str) -> str:
    return f"llvm.x86.avx512.{instruction}.512" if target().has_avx512 else f"llvm.x86.avx2.{instruction}"


@cache
def choose_arithmetic(layout: Layout, target: Target, rounds: bool) -> Arithmetic:
    """The fastest one that is allowed."""
    if rounds and layout.form == DENSE and layout.number == BF16 and target.has("avx512bf16", "avx512bw"):
        return PairArithmetic(layout)
    # Without VNNI, pairs of products are summed in 16 bits, which 8-bit codes would overflow.
    fits = target.has_vnni or (target.has("avx2") and layout.bits < 8)
    if rounds and layout.form not in (DENSE, MXFP8) and fits:
        return (ByteArithmetic if isinstance(layout.form, Affine) else E2m1Arithmetic)(layout)
    return Arithmetic(layout)
