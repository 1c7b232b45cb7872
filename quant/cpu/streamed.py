"""The product for a few tokens, where reading the weights is all that counts: each row is read once, in order.

A lane is a unit of the row, so the scales load as they lie.
"""

from functools import partial

from mlx_run.quant.cpu.arithmetic import Arithmetic
from mlx_run.quant.cpu.layout import span_lanes
from mlx_run.quant.cpu.plans import Product
from mlx_run.quant.cpu.records import chain_words
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, when
from mlx_run.quant.jit.kernel import Int, kernel
from mlx_run.quant.jit.values import F32, I64, U32, Value, fma, minimum, where
from mlx_run.quant.jit.vectors import ceil_div, transpose

MAX_TOKENS = 8
TASK_BYTES = 1 << 16
_TOGETHER = (1, 2, 3, 4, 6, MAX_TOKENS)
_AHEAD = 8192  # bytes of codes
# Rows are taken a slab of sections at a time if the tokens' records would not stay in the first-level cache.
_RECORD_BYTES = 22_000


@kernel
def multiply(number: Int, product: Product, *, arithmetic: Arithmetic) -> None:
    task, lanes, section = product.task(number), span_lanes(target().lanes), arithmetic.section
    weights, columns = product.weights(arithmetic.layout), product.columns
    held = max(_RECORD_BYTES // (4 * lanes * chain_words(arithmetic, lanes, section)), MAX_TOKENS)
    slab = I64(held) // task.tokens * section
    chains = stack(F32 * lanes, held * lanes)  # [section, token, row]
    results = stack(F32 * lanes, MAX_TOKENS)
    lead = where(columns > slab, columns * lanes, _AHEAD * 8 // (arithmetic.layout.form.bits or 16) + columns)
    ahead = Variable((task.rows_before + task.row) * columns + lead)

    def sum_chains(together: int, first_row: Value, start: Value, end: Value) -> None:
        tokens = [minimum(task.tokens - 1, i) for i in range(together)]  # spare ones repeat the last
        records = [task.records(token).view(U32 * lanes) for token in tokens]
        height = target().registers // 16  # rows at once, which share the loads of the records
        rows = minimum(product.rows - first_row, lanes)
        with loop(rows, step=height) as row, loop(end, start=start, step=section) as column:
            sums = [[Variable((F32 * lanes)(0)) for _ in range(height)] for _ in tokens]
            firsts = [(task.rows_before + first_row + minimum(row + i, rows - 1)) * columns for i in range(height)]
            parts, coming = [weights.at(first + column).padded(section) for first in firsts], weights.at(ahead.value)
            ahead.value += (count := minimum(end - column, section)) * height
            with loop(ceil_div(count, weights.span)) as span:
                for i in range(height):
                    coming.prefetch(span * height + i, once=together == 1)
                word = column // section * product.chain_size + 1 + span * arithmetic.record_words
                units = [partial(arithmetic.entry, part.read(span)) for part in parts]
                arithmetic.add_products(sums, [*units], [record + word for record in records])
            for token, variables in zip(tokens, sums, strict=True):
                for i, running in enumerate(variables):
                    chains[((column - start) // section * task.tokens + token) * lanes + row + i] = running.value

    with loop(minimum(task.row + product.task_rows, product.rows), start=task.row, step=lanes) as first_row:
        with loop(task.tokens) as token:
            results[token] = 0
        with loop(columns, step=slab) as start:
            end = minimum(start + slab, columns)
            for fewer, together in zip((0, *_TOGETHER), _TOGETHER, strict=False):
                with when((task.tokens > fewer) & (task.tokens <= together)):
                    sum_chains(together, first_row, start, end)
            with loop(ceil_div(end - start, section)) as index, loop(task.tokens) as token:
                scales = (task.records(token) + (start // section + index) * product.chain_size * lanes).view(F32)
                square, total = chains + (index * task.tokens + token) * lanes, results[token]
                for chain, sums in enumerate(transpose([square[row] for row in range(lanes)])):
                    total = fma(sums, scales[chain], total)
                results[token] = total
        with loop(task.tokens) as token:
            task.store(token, first_row, results[token])
