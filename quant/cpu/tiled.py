"""The product for many tokens, where arithmetic is all that counts.

A task multiplies a tile of the matrix, two registers' worth of rows, by a block of tokens. It decodes the tile a
section at a time into a panel, transposed so that a lane is a row; no sum then crosses lanes.
"""

from functools import partial

from mlx_run.quant.cpu.arithmetic import Arithmetic
from mlx_run.quant.cpu.layout import span_lanes
from mlx_run.quant.cpu.plans import Product, Task
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack
from mlx_run.quant.jit.kernel import Int, kernel
from mlx_run.quant.jit.values import ADDRESS, F32, I64, U32, Pointer, Value, fma, maximum, minimum
from mlx_run.quant.jit.vectors import ceil_div, transpose

REGISTERS = 2
MAX_TOKENS = 192
_CACHED_BYTES = 26_000  # of the panel, which stay in the first-level cache while all the tokens pass


class _Panel:
    """A section of a tile, as [chain, span, entry, vector] with a row in each lane."""

    def __init__(self, task: Task, arithmetic: Arithmetic) -> None:
        self._task, self._arithmetic, self.lanes = task, arithmetic, span_lanes(target().lanes)
        self.weights = task.product.weights(arithmetic.layout)
        self.vectors = REGISTERS * target().lanes // self.lanes
        # One spare vector, or all the chains would compete for the same sets of the cache.
        self._chain = arithmetic.section // self.weights.span * arithmetic.entries * self.vectors + 1
        self._entries = stack(U32 * self.lanes, self.lanes * self._chain)
        self.cached_units = _CACHED_BYTES // (arithmetic.entries * self.vectors * 4 * self.lanes)

    def fill(self, column: Value, count: Value) -> None:
        task, lanes, entries = self._task, self.lanes, self._arithmetic.entries
        squares, size = stack(U32 * lanes, entries * lanes), self.weights.span
        with loop(self.vectors) as vector, loop(ceil_div(count, size)) as span:
            with loop(lanes) as lane:
                row = task.rows_before + minimum(task.row + vector * lanes + lane, task.product.rows - 1)
                read = self.weights.at(row * task.product.columns + column + span * size).padded(size).read(0)
                for entry in range(entries):
                    squares[entry * lanes + lane] = self._arithmetic.entry(read, entry)
            with loop(entries) as index:
                for chain, turned in enumerate(transpose([squares[index * lanes + i] for i in range(lanes)])):
                    self._entries[chain * self._chain + (span * entries + index) * self.vectors + vector] = turned

    def entry(self, chain: Value, span: Value, vector: int, index: int) -> Value:
        unit = self._entries + (chain * self._chain + span * (self._arithmetic.entries * self.vectors))
        return unit[index * self.vectors + vector]


@kernel
def multiply(number: Int, product: Product, *, arithmetic: Arithmetic) -> None:
    task, section, layout = product.task(number), arithmetic.section, arithmetic.layout
    panel, together = _Panel(task, arithmetic), 6 if target().registers == 32 else 3
    lanes, vectors, passes = panel.lanes, panel.vectors, ceil_div(task.tokens, together)
    results, records = stack(F32 * lanes, MAX_TOKENS * vectors), stack(ADDRESS, MAX_TOKENS)
    with loop(passes * together) as token:  # spare ones repeat the last
        records[token] = Value(ADDRESS, task.records(minimum(token, task.tokens - 1)).name)
        results[token * vectors] = (F32 * (vectors * lanes))(0)

    # The next tile is fetched at an even pace, a little with each unit of each pass.
    ahead = Variable((task.rows_before + task.row + vectors * lanes) * product.columns)
    pace = ceil_div(I64(vectors * lanes * layout.unit), passes)
    with loop(product.columns, step=section) as column:
        count = minimum(product.columns - column, section)
        units = ceil_div(count, layout.unit) if layout.is_consecutive else ceil_div(count, panel.weights.span) * lanes
        chains, cached = minimum(units, lanes), maximum(I64(panel.cached_units) // ceil_div(units, lanes), 1)
        panel.fill(column, count)
        with (
            loop(chains, step=cached) as first,
            loop(passes) as turn,
            loop(minimum(first + cached, chains), start=first) as chain,
        ):
            start = (column // section * lanes + chain) * product.chain_size
            heads = [Pointer(U32, records[turn * together + t].name) + start for t in range(together)]
            sums = [[Variable((F32 * lanes)(0)) for _ in range(vectors)] for _ in heads]
            with loop(ceil_div(units - chain, lanes)) as span:
                panel.weights.at(ahead.value).prefetch(0)
                ahead.value += pace
                tile = [partial(panel.entry, chain, span, vector) for vector in range(vectors)]
                arithmetic.add_products(sums, [*tile], [head + (1 + span * arithmetic.record_words) for head in heads])
            for t, (head, row) in enumerate(zip(heads, sums, strict=True)):
                held = results + (turn * together + t) * vectors
                for vector, running in enumerate(row):
                    held[vector] = fma(running.value, head[0].view(F32), held[vector])

    with loop(task.tokens) as token:
        task.store(token, task.row, (results + token * vectors).load(vectors * lanes))
