"""Rows of an embedding table as float32."""

from mlx_run.quant.cpu.layout import Layout
from mlx_run.quant.forms import DENSE
from mlx_run.quant.jit.control import loop
from mlx_run.quant.jit.kernel import Bytes, Float, Floats, Int, Ints, kernel
from mlx_run.quant.jit.numbers import widen
from mlx_run.quant.jit.values import U32
from mlx_run.quant.jit.vectors import parts


@kernel
def look_up(
    token: Int,
    ids: Ints,
    codes: Bytes,
    scales: Bytes,
    biases: Bytes,
    columns: Int,
    factor: Float,
    out: Floats,
    *,
    layout: Layout,
) -> None:
    first, out = ids[token] * columns, out + token * columns
    if layout.form == DENSE:
        for part in parts(columns):
            part.store(out, widen(part.load(codes.view(layout.number) + first)) * factor)
        return
    with loop(columns, step=layout.unit) as column:
        unit, group = codes.view(U32) + (first + column) * layout.bits // 32, (first + column) // layout.form.group
        words = [unit[i] for i in range(layout.unit_words)]
        scaling = [
            layout.scale(array.view(layout.number)[group]) for array in (scales, biases)[: layout.scaling_arrays]
        ]
        for i in range(layout.unit):
            out[column + i] = layout.weight(words, i, scaling) * factor
