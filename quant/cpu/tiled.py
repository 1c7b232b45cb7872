"""The product for many tokens, where arithmetic is all that counts.

A task multiplies a tile of the matrix, two vectors' worth of rows, by a block of tokens. It takes the tile a slab of
columns at a time, transposed into the first-level cache so that a lane is a row; no sum then crosses lanes.
"""

from collections.abc import Callable
from functools import partial

from mlx_run.quant.cpu.arithmetic import Arithmetic, Unit
from mlx_run.quant.cpu.layout import Layout
from mlx_run.quant.cpu.plans import Product, Task
from mlx_run.quant.forms import DENSE
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack
from mlx_run.quant.jit.kernel import Int, kernel
from mlx_run.quant.jit.values import ADDRESS, F32, I64, U32, Pointer, Value, minimum
from mlx_run.quant.jit.vectors import Part, ceil_div, transpose

VECTORS = 2
MAX_TOKENS = 192


class _Slab:
    """Some columns of a tile, as [word or group, vector] with a row in each lane."""

    def __init__(self, task: Task, layout: Layout) -> None:
        self._task, self._layout, lanes = task, layout, target().lanes
        self.columns = 4096 // layout.bits if layout.form == DENSE else 512
        self._group = layout.form.group or self.columns
        self._words = stack(U32 * lanes, self.columns * layout.bits // 32 * VECTORS)
        groups = max(self.columns // self._group, lanes)
        self._scaling = [stack(F32 * lanes, groups * VECTORS) for _ in range(layout.scaling_arrays)]

    def fill(self, column: Value, units: Value) -> None:
        product, layout, lanes = self._task.product, self._layout, target().lanes
        row_bytes, row_groups = product.columns * layout.bits // 8, product.columns // self._group

        def words(row: Value, at: Value) -> Value:
            part = Part(column * layout.bits // 8 + at * 4, row_bytes, 4 * lanes)
            return part.load(product.codes + row * row_bytes).view(U32)

        def scales(array: Pointer, row: Value, at: Value) -> Value:
            return layout.scale(Part(column // self._group + at, row_groups, lanes).load(array + row * row_groups))

        self._transpose(self._words, units * layout.unit_words, words)
        for panel, array in zip(self._scaling, product.scaling(layout), strict=True):
            self._transpose(panel, units * layout.unit // self._group, partial(scales, array))

    def _transpose(self, panel: Pointer, count: Value, load: Callable[[Value, Value], Value]) -> None:
        task, lanes = self._task, target().lanes
        with loop(VECTORS) as vector, loop(count, step=lanes) as at:
            rows = [minimum(task.row + vector * lanes + i, task.product.rows - 1) for i in range(lanes)]
            for i, turned in enumerate(transpose([load(task.rows_before + row, at) for row in rows])):
                panel[(at + i) * VECTORS + vector] = turned

    def unit(self, index: Value, vector: int) -> Unit:
        count, group = self._layout.unit_words, index * self._layout.unit // self._group
        words = [self._words[(index * count + i) * VECTORS + vector] for i in range(count)]
        return Unit(words, [panel[group * VECTORS + vector] for panel in self._scaling])


@kernel
def multiply(number: Int, product: Product, *, arithmetic: Arithmetic) -> None:
    task, lanes, layout, run = product.task(number), target().lanes, arithmetic.layout, arithmetic.run
    together = 6 if target().registers == 32 else 3
    slab, passes = _Slab(task, layout), ceil_div(task.tokens, together)
    results, records = stack(F32 * lanes, MAX_TOKENS * VECTORS), stack(ADDRESS, MAX_TOKENS)
    with loop(passes * together) as token:  # spare ones repeat the last
        records[token] = Value(ADDRESS, task.records(minimum(token, task.tokens - 1)).name)
        results[token * VECTORS] = (F32 * (VECTORS * lanes))(0)

    # The next tile is fetched at an even pace, a little with each unit of each pass.
    ahead = Variable((task.rows_before + task.row + VECTORS * lanes) * product.columns)
    pace = ceil_div(I64(VECTORS * lanes * layout.unit), passes)
    with loop(product.columns, step=slab.columns) as column:
        units = ceil_div(minimum(product.columns - column, slab.columns), layout.unit * run) * run
        slab.fill(column, units)
        with loop(passes) as turn:
            held = results + turn * (together * VECTORS)
            sums = [[Variable(held[t * VECTORS + v]) for v in range(VECTORS)] for t in range(together)]
            starts = [Pointer(U32, records[turn * together + t].name) for t in range(together)]
            with loop(units, step=run) as first:
                met = [start + (column // layout.unit + first) * arithmetic.record_words for start in starts]
                with arithmetic.running(sums, met) as running, loop(run) as place:
                    product.prefetch(layout, ahead.value, VECTORS * lanes * layout.unit // 2)
                    ahead.value += pace
                    tile = [slab.unit(first + place, v) for v in range(VECTORS)]
                    arithmetic.add_products(running, tile, [record + place * arithmetic.record_words for record in met])
            for i, total in enumerate(variable for row in sums for variable in row):
                held[i] = total.value

    with loop(task.tokens) as token:
        task.store(token, task.row, (results + token * VECTORS).load(VECTORS * lanes))
