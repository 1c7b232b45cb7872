"""The product for a few tokens, where reading the weights is all that counts: each row is read once, in order.

A lane is a unit of the row, so the scales load as they lie.
"""

from mlx_run.quant.cpu.arithmetic import Arithmetic, Sums, Unit
from mlx_run.quant.cpu.layout import Layout
from mlx_run.quant.cpu.plans import Product, Task
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, when
from mlx_run.quant.jit.kernel import Int, kernel
from mlx_run.quant.jit.values import F32, U32, Index, Value, minimum, where
from mlx_run.quant.jit.vectors import Part, totals, unzip

MAX_TOKENS = 8
TASK_BYTES = 1 << 16
_TOGETHER = (1, 2, 4, 6, MAX_TOKENS)
_AHEAD = 4096  # bytes of codes
# Rows are taken a slab of columns at a time if the tokens' records would not stay in the first-level cache.
_RECORD_BYTES = 21_000


def _read(product: Product, layout: Layout, first: Value, count: Index) -> Unit:
    """A unit in each lane, from weight number `first` on. Only `count` weights exist."""
    lanes, group = target().lanes, layout.form.group
    codes, nbytes = product.codes + first * layout.bits // 8, 4 * lanes
    vectors = [Part(i * nbytes, count * layout.bits // 8, nbytes).load(codes) for i in range(layout.unit_words)]
    scaling = []
    for array in product.scaling(layout):
        stored = Part(0, count // group, lanes * layout.unit // group).load(array + first // group)
        scaling.append(layout.scale(stored).pick(lane * layout.unit // group for lane in range(lanes)))
    return Unit(unzip([vector.view(U32) for vector in vectors]), scaling)


def _multiply(task: Task, arithmetic: Arithmetic, together: int) -> None:
    product, layout, lanes = task.product, arithmetic.layout, target().lanes
    columns, span = product.columns, lanes * layout.unit
    slab = max(1, _RECORD_BYTES // (together * lanes * 4 * arithmetic.record_words)) * span
    tokens = [minimum(task.tokens - 1, i) for i in range(together)]  # spare ones repeat the last
    records = [task.records(token).view(U32 * lanes) for token in tokens]
    unsummed = stack(F32 * lanes, together * lanes)
    lead = where(columns > slab, columns * lanes, _AHEAD * 8 // layout.bits)
    ahead = Variable((task.rows_before + task.row) * columns + lead)

    def add(sums: Sums, row: Value, column: Value, count: Index) -> None:
        product.prefetch(layout, ahead.value, span, once=together == 1)
        ahead.value += count
        unit = _read(product, layout, (task.rows_before + row) * columns + column, count)
        met = [record + column // span * arithmetic.record_words for record in records]
        with arithmetic.running(sums, met) as running:
            arithmetic.add_products(running, [unit], met)

    with loop(minimum(task.row + product.task_rows, product.rows), start=task.row, step=lanes) as first_row:
        with loop(columns, step=slab) as start, loop(minimum(product.rows - first_row, lanes)) as row:
            end = minimum(start + slab, columns)
            sums = [[Variable(where(start > 0, unsummed[i * lanes + row], 0))] for i in range(together)]
            with loop(whole := end // span * span, start=start, step=span) as column:
                add(sums, first_row + row, column, span)
            with when(whole < end):
                add(sums, first_row + row, whole, end - whole)
            for i, (running,) in enumerate(sums):
                unsummed[i * lanes + row] = running.value
        with loop(task.tokens) as token:
            task.store(token, first_row, totals([unsummed[token * lanes + i] for i in range(lanes)]))


@kernel
def multiply(number: Int, product: Product, *, arithmetic: Arithmetic) -> None:
    task = product.task(number)
    for fewer, together in zip((0, *_TOGETHER), _TOGETHER, strict=False):
        with when((task.tokens > fewer) & (task.tokens <= together)):
            _multiply(task, arithmetic, together)
