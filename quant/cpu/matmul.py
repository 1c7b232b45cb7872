"""The one matrix product, for every form and number of tokens.

A task multiplies a tile of the matrix, two vectors' worth of rows, by a block of tokens. It takes the tile a slab of
columns at a time, transposed into the first-level cache so that a lane is a row; no sum then crosses lanes.
Meanwhile it prefetches the next task's tile.
"""

from collections.abc import Callable

from mlx_run.quant.cpu.arithmetic import Arithmetic
from mlx_run.quant.cpu.assembly import target
from mlx_run.quant.cpu.control import Variable, loop, stack, when, while_
from mlx_run.quant.cpu.kernel import Bytes, Float, Floats, Int, Ints, Words, kernel
from mlx_run.quant.cpu.values import F32, I64, U32, Pointer, Value, minimum
from mlx_run.quant.cpu.vectors import Part, prefetch, transpose
from mlx_run.quant.forms import DENSE

VECTORS = 2
MAX_BLOCK = 192
BLOCK_FIELDS = 3  # matrix, first place in the order, tokens


@kernel
def plan_blocks(
    _: Int, matrix_of: Words, products: Int, matrices: Int, block: Int, order: Ints, blocks: Ints, count: Ints
) -> None:
    """Sort products by their matrix, and cut each matrix's share into `count` even blocks of at most `block`."""
    placed, made = Variable(I64(0)), Variable(I64(0))
    with loop(matrices) as matrix:
        first = placed.value
        with loop(products) as product, when(matrix_of[product].to(I64).equals(matrix)):
            order[placed.value] = product
            placed.value += 1
        share = placed.value - first
        pieces = (share + block - 1) // block
        with loop(pieces) as piece:
            start, end = share * piece // pieces, share * (piece + 1) // pieces
            for i, number in enumerate((matrix, first + start, end - start)):
                blocks[made.value * BLOCK_FIELDS + i] = number
            made.value += 1
    count[0] = made.value


@kernel
def write_records(token: Int, x: Floats, records: Words, columns: Int, *, arithmetic: Arithmetic) -> None:
    units = (columns + (arithmetic.unit - 1)) // arithmetic.unit
    with loop(units) as unit:
        values = Part(unit * arithmetic.unit, columns, arithmetic.unit).load(x + token * columns)
        arithmetic.write_record(values, records + (token * units + unit) * arithmetic.record_words)


class _Slab:
    """Some columns of a tile, as [word or group, vector] with a row in each lane."""

    def __init__(self, arithmetic: Arithmetic, codes: Pointer, scaling: list[Pointer], columns: Value) -> None:
        self.arithmetic, self.layout, self.lanes = arithmetic, arithmetic.layout, target().lanes
        self.codes, self.scaling = codes, [array.view(self.layout.number) for array in scaling]
        self.columns = 4096 // self.layout.bits if self.layout.form == DENSE else 512
        self.group = self.layout.form.group or self.columns
        self.row_bytes, self.row_groups = columns * self.layout.bits // 8, columns // self.group
        self.words = stack(U32 * self.lanes, self.columns * self.layout.bits // 32 * VECTORS)
        self.factors = [stack(F32 * self.lanes, max(self.columns // self.group, self.lanes) * VECTORS) for _ in scaling]

    def fill(self, first_row: Value, rows: Value, column: Value) -> None:
        lanes, layout = self.lanes, self.layout

        def turn(panel: Pointer, count: Value, load: Callable[[Value, Value], Value]) -> None:
            with loop(VECTORS) as vector, loop(count, step=lanes) as at:
                square = [load(first_row + minimum(vector * lanes + i, rows - 1), at) for i in range(lanes)]
                for i, turned in enumerate(transpose(square)):
                    panel[(at + i) * VECTORS + vector] = turned

        byte, group = column * layout.bits // 8, column // self.group
        unit_bytes = self.arithmetic.unit * layout.bits // 8
        padded = (self.row_bytes - byte + (unit_bytes - 1)) // unit_bytes * unit_bytes
        turn(
            self.words,
            minimum(padded, self.columns * layout.bits // 8) // 4,
            lambda row, at: (
                Part(byte + at * 4, self.row_bytes, 4 * lanes).load(self.codes + row * self.row_bytes).view(U32)
            ),
        )
        groups = minimum(self.row_groups - group, self.columns // self.group)
        for array, panel in zip(self.scaling, self.factors, strict=True):
            turn(
                panel,
                groups,
                lambda row, at, array=array: layout.scale(
                    Part(group + at, self.row_groups, lanes).load(array + row * self.row_groups)
                ),
            )

    def prefetch(self, first_row: Value, column: Value) -> None:
        """A unit's share of another tile, in the order of its addresses."""
        rows, unit = VECTORS * self.lanes, self.arithmetic.unit
        bits = self.layout.bits
        prefetch(self.codes + (first_row * self.row_bytes + column * (rows * bits // 8)), rows * unit * bits // 8)
        for array in self.scaling:
            prefetch(
                array + (first_row * self.row_groups + column * rows // self.group),
                rows * unit // self.group * array.element.nbytes,
            )

    def multiply(self, unit: Value, records: list[Pointer], sums: list[list[Variable]]) -> None:
        """Add one unit's products to `sums` [token][vector]."""
        arithmetic, lanes = self.arithmetic, self.lanes
        count, group = arithmetic.unit * self.layout.bits // 32, unit // (self.group // arithmetic.unit)
        words = [[self.words[(unit * count + i) * VECTORS + v] for i in range(count)] for v in range(VECTORS)]
        scaling = [[panel[group * VECTORS + v] for panel in self.factors] for v in range(VECTORS)]
        partials = [[arithmetic.begin(record).stretch(lanes)] * VECTORS for record in records]
        for step in range(arithmetic.steps):
            operands = [arithmetic.operand(words[v], step, scaling[v]) for v in range(VECTORS)]
            for record, partial in zip(records, partials, strict=True):
                word = record[step].stretch(lanes)
                partial[:] = [arithmetic.accumulate(partial[v], operands[v], word) for v in range(VECTORS)]
        for record, partial, running in zip(records, partials, sums, strict=True):
            for v in range(VECTORS):
                running[v].value = arithmetic.finish(running[v].value, partial[v], scaling[v], record)


@kernel
def multiply(
    task: Int,
    blocks: Ints,
    block_count: Int,
    order: Ints,
    fan_out: Int,
    records: Words,
    codes: Bytes,
    scales: Bytes,
    biases: Bytes,
    rows: Int,
    columns: Int,
    factor: Float,
    out: Floats,
    out_size: Int,
    out_start: Int,
    *,
    arithmetic: Arithmetic,
) -> None:
    """Product p takes the records of token p // `fan_out`, and writes to row p of `out` from `out_start` on."""
    lanes, unit = target().lanes, arithmetic.unit
    tile = VECTORS * lanes
    tiles, units = (rows + (tile - 1)) // tile, (columns + (unit - 1)) // unit

    def first_row(task: Value) -> Value:
        return blocks[minimum(task // tiles, block_count - 1) * BLOCK_FIELDS] * rows + task % tiles * tile

    block, row = blocks + task // tiles * BLOCK_FIELDS, task % tiles * tile
    products, tokens, this_tile, next_tile = order + block[1], block[2], first_row(task), first_row(task + 1)
    slab = _Slab(arithmetic, codes, [scales, biases][: arithmetic.layout.scaling_arrays], columns)
    results, offsets = stack(F32 * lanes, MAX_BLOCK * VECTORS), stack(I64, MAX_BLOCK)
    with loop(tokens) as token:
        offsets[token] = products[token] // fan_out * units * arithmetic.record_words
        results[token * VECTORS] = (F32 * tile)(0)

    with loop(columns, step=slab.columns) as column:
        slab.fill(this_tile, minimum(rows - row, tile), column)
        done = Variable(I64(0))
        for together in (6, 4, 2, 1) if target().registers == 32 else (3, 2, 1):
            with while_(lambda together=together: done.value + together <= tokens):
                held = [results + (done.value + t) * VECTORS for t in range(together)]
                sums = [[Variable(result[v]) for v in range(VECTORS)] for result in held]
                starts = [records + offsets[done.value + t] for t in range(together)]
                with loop(minimum(units - column // unit, slab.columns // unit)) as i:
                    slab.prefetch(next_tile, column + i * unit)
                    slab.multiply(i, [start + (column // unit + i) * arithmetic.record_words for start in starts], sums)
                for result, running in zip(held, sums, strict=True):
                    for v in range(VECTORS):
                        result[v] = running[v].value
                done.value += together

    with loop(tokens) as token:
        result = (results + token * VECTORS).load(tile)
        Part(row, rows, tile).store(out + (products[token] * out_size + out_start), result * factor)
