"""The product for a few tokens, where reading the weights is all that counts: each row is read once, in order.

A lane is a unit of the row, so the scales load as they lie.
"""

from mlx_run.quant.cpu.arithmetic import Arithmetic, Unit
from mlx_run.quant.cpu.assembly import target
from mlx_run.quant.cpu.control import Variable, loop, stack, when
from mlx_run.quant.cpu.kernel import Int, kernel
from mlx_run.quant.cpu.plans import Product, Task
from mlx_run.quant.cpu.values import F32, U32, Index, Value, minimum
from mlx_run.quant.cpu.vectors import Part, prefetch, totals, unzip

MAX_TOKENS = 8
TASK_BYTES = 1 << 16
_TOGETHER = (1, 2, 4, 6, MAX_TOKENS)
_AHEAD = 4096  # bytes of codes


def _read(product: Product, arithmetic: Arithmetic, first: Value, count: Index) -> Unit:
    """A unit in each lane, from weight number `first` on. Only `count` weights exist."""
    layout, lanes = arithmetic.layout, target().lanes
    codes, nbytes = product.codes + first * layout.bits // 8, 4 * lanes
    prefetch(codes + _AHEAD, layout.unit_words * nbytes)
    vectors = [Part(i * nbytes, count * layout.bits // 8, nbytes).load(codes) for i in range(layout.unit_words)]
    scaling = []
    for array in product.scaling(layout):
        group = layout.form.group
        (array + (first + _AHEAD * 8 // layout.bits) // group).prefetch()
        stored = Part(0, count // group, lanes * layout.unit // group).load(array + first // group)
        scaling.append(layout.scale(stored).pick(lane * layout.unit // group for lane in range(lanes)))
    return Unit(unzip([vector.view(U32) for vector in vectors]), scaling)


def _multiply(task: Task, arithmetic: Arithmetic, together: int) -> None:
    product, lanes = task.product, target().lanes
    span = lanes * arithmetic.unit
    whole = product.columns // span * span
    tokens = [minimum(task.tokens - 1, i) for i in range(together)]  # spare ones repeat the last
    records = [task.records(token).view(U32 * lanes) for token in tokens]
    unsummed = stack(F32 * lanes, together * lanes)
    with loop(minimum(task.row + product.task_rows, product.rows), start=task.row, step=lanes) as first_row:
        with loop(minimum(product.rows - first_row, lanes)) as row:
            first = (task.rows_before + first_row + row) * product.columns
            sums = [[Variable((F32 * lanes)(0))] for _ in tokens]

            def add(column: Value, count: Index) -> None:
                at = column // span * arithmetic.record_words
                unit = _read(product, arithmetic, first + column, count)
                arithmetic.add_products(sums, [unit], [record + at for record in records])

            with loop(whole, step=span) as column:
                add(column, span)
            with when(whole < product.columns):
                add(whole, product.columns - whole)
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
