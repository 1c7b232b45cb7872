"""The ways to multiply weights by activations: as float32, as pairs of bfloat16, and as int8.

Each lane holds a unit of weights, and meets a record of a token's activations: a 32-bit operand made from the weights
and a word of the record at each step.

Both product kernels add in one order, so that a token's result is the same in any pass. A row is cut into sections of a
few spans. The units that have the same lane in a section's spans are a chain, which is summed first. The chains' sums,
each times the scale of its activations, are then added in turn.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import mlx.core as mx

from mlx_run.quant.cpu.layout import Layout, Span
from mlx_run.quant.cpu.shuffles import kept, x86
from mlx_run.quant.forms import DENSE, MXFP8
from mlx_run.quant.jit.assembly import assign, target
from mlx_run.quant.jit.control import Variable
from mlx_run.quant.jit.numbers import narrow, nearest
from mlx_run.quant.jit.target import Target
from mlx_run.quant.jit.values import BF16, F32, I8, I16, I32, U8, U16, U32, Pointer, Value, call, fma

Unit = Callable[[int], Value]
"""Gives its entries: the operand of each step, and then its scaling."""


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """In float32, which serves every form and processor."""

    layout: Layout

    section = 1024
    """Columns."""
    is_scaled = False
    """Whether each chain's activations are scaled to fit int8."""
    weights_in_step = 1

    @property
    def steps(self) -> int:
        return self.layout.unit // self.weights_in_step

    @property
    def entries(self) -> int:
        return self.steps

    @property
    def record_words(self) -> int:
        return self.steps

    def encode(self, x: list[Value]) -> list[Value]:
        """The words of the records, from each of their activations."""
        return [each.view(U32) for each in x]

    def entry(self, span: Span, index: int) -> Value:
        return self.layout.weight(span, index).view(U32)

    def add_products(self, sums: list[list[Variable]], units: list[Unit], records: list[Pointer]) -> None:
        """Add each record times each unit to `sums` [record][unit]. A record's words may be scalars or vectors."""
        zeros = [[F32(0)] * len(units)] * len(records)
        for variables, row in zip(sums, self._dots(zeros, units, records, range(self.steps)), strict=True):
            for running, partial in zip(variables, row, strict=True):
                running.value += partial

    def _dots(
        self, partials: list[list[Value]], units: list[Unit], records: list[Pointer], steps: Sequence[int]
    ) -> list[list[Value]]:
        partials = [list(row) for row in partials]
        for step in steps:
            operands = [unit(step) for unit in units]
            for record, row in zip(records, partials, strict=True):
                word = record[step].stretch(lanes := operands[0].lanes)
                row[:] = [self.accumulate(a.stretch(lanes), b, word) for a, b in zip(row, operands, strict=True)]
        return partials

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        return fma(operand.view(F32), word.view(F32), partial)


class PairArithmetic(Arithmetic):
    """For dense bfloat16, with the activations rounded to it."""

    weights_in_step = 2

    def encode(self, x: list[Value]) -> list[Value]:
        return [_pairs([narrow(each, BF16) for each in x[i : i + 2]]) for i in range(0, len(x), 2)]

    def entry(self, span: Span, index: int) -> Value:
        return _pairs(span.words[2 * index : 2 * index + 2])

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        a, b = (f"<32 x bfloat> {assign(f'bitcast {pairs} to <32 x bfloat>')}" for pairs in (operand, word))
        return Value(
            partial.type, assign(f"call {partial.type} @llvm.x86.avx512bf16.dpbf16ps.512({partial}, {a}, {b})")
        )


class ByteArithmetic(Arithmetic):
    """The weights' bytes as they are, times activations rounded to int8, with VNNI.

    A record ends with each part's sum, which the bias multiplies or which takes the bytes' offset away again.
    """

    section, is_scaled, weights_in_step = 2048, True, 4

    @property
    def entries(self) -> int:
        return self.steps + self.layout.parts * (1 + self.layout.has_biases)

    @property
    def record_words(self) -> int:
        return self.steps + self.layout.parts

    def encode(self, x: list[Value]) -> list[Value]:
        layout, codes = self.layout, [nearest(each) for each in x]
        size = layout.unit // layout.parts
        sums = [reduce(operator.add, codes[start : start + size]) for start in range(0, layout.unit, size)]
        tail = [each.to(F32) if layout.has_biases else each * -layout.offset for each in sums]
        return [*self._words([codes[index].view(U32) for index in layout.order]), *(each.view(U32) for each in tail)]

    def _words(self, codes: list[Value]) -> list[Value]:
        return _packed(codes, 4)

    def entry(self, span: Span, index: int) -> Value:
        return self.layout.bytes(span, index) if index < self.steps else span.scaling[index - self.steps].view(U32)

    def add_products(self, sums: list[list[Variable]], units: list[Unit], records: list[Pointer]) -> None:
        layout, size = self.layout, self.steps // self.layout.parts
        for part in range(layout.parts):
            at = self.steps + part
            begun = [[I32(0) if layout.has_biases else record[at].view(I32)] * len(units) for record in records]
            dots = self._dots(begun, units, records, range(part * size, (part + 1) * size))
            for record, variables, row in zip(records, sums, dots, strict=True):
                for unit, running, dot in zip(units, variables, row, strict=True):
                    running.value = fma(dot.to(F32), unit(at).view(F32), running.value)
                    if layout.has_biases:
                        running.value = fma(unit(at + layout.parts).view(F32), record[at].view(F32), running.value)

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * partial.lanes}"
        return call(name, partial.type, partial, operand.view(U8), word.view(I8))


class SmallByteArithmetic(ByteArithmetic):
    """Without VNNI, products are summed in 16 bits for as many steps as cannot overflow."""

    def _dots(
        self, partials: list[list[Value]], units: list[Unit], records: list[Pointer], steps: Sequence[int]
    ) -> list[list[Value]]:
        count = min(1 << _steps_in_16_bits(self.layout).bit_length() - 1, len(steps))
        for first in range(0, len(steps), count):
            zeros = [[I32(0)] * len(units)] * len(records)
            pairs = super()._dots(zeros, units, records, steps[first : first + count])
            partials = [
                [a + _pair_products(b, b.type(0x10001)) for a, b in zip(*rows, strict=True)]
                for rows in zip(partials, pairs, strict=True)
            ]
        return partials

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        name = x86("pmaddubs.w" if target().has_avx512 else "pmadd.ub.sw")
        products = call(name, I16 * (2 * word.lanes), operand.view(U8), word.view(I8))
        return kept((partial.view(I16) + products).view(I32))


class LargeByteArithmetic(ByteArithmetic):
    """Without VNNI, bytes too large for that are multiplied as 16-bit numbers: the even ones, then the odd."""

    weights_in_step = 2

    def _words(self, codes: list[Value]) -> list[Value]:
        return _packed([codes[start + i] for start in range(0, len(codes), 4) for i in (0, 2, 1, 3)], 2)

    def entry(self, span: Span, index: int) -> Value:
        if index >= self.steps:
            return super().entry(span, index)
        pairs = self.layout.bytes(span, index // 2).view(U16)
        return (pairs >> 8 if index % 2 else pairs & 255).view(U32)

    def accumulate(self, partial: Value, operand: Value, word: Value) -> Value:
        return kept(partial + _pair_products(operand, word))


def _pairs(halves: list[Value]) -> Value:
    return halves[0].pick(range(2 * halves[0].lanes), halves[1]).view(U32)


def _pair_products(a: Value, b: Value) -> Value:
    return call(x86("pmaddw.d" if target().has_avx512 else "pmadd.wd"), I32 * a.lanes, a.view(I16), b.view(I16))


def _steps_in_16_bits(layout: Layout) -> int:
    return 32767 // (2 * 127 * max(layout.table))


def _packed(numbers: list[Value], count: int) -> list[Value]:
    """The low bits of `count` numbers in each word."""
    bits = 32 // count
    placed = [(number & (2**bits - 1)) << (i % count * bits) for i, number in enumerate(numbers)]
    return [reduce(operator.or_, placed[start : start + count]) for start in range(0, len(placed), count)]


@cache
def choose_arithmetic(layout: Layout, target: Target, rounds: bool) -> Arithmetic:
    """The fastest one that is allowed."""
    if layout.form == DENSE:
        in_pairs = rounds and layout.dtype == mx.bfloat16 and target.has("avx512bf16", "avx512bw")
        return (PairArithmetic if in_pairs else Arithmetic)(layout)
    if not rounds or layout.form == MXFP8 or not target.has("avx2"):
        return Arithmetic(layout)
    if target.has_vnni:
        return ByteArithmetic(layout)
    return (SmallByteArithmetic if _steps_in_16_bits(layout) else LargeByteArithmetic)(layout)
