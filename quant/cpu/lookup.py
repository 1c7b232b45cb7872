"""Rows of an embedding table as float32."""

from mlx_run.quant.cpu.layout import Layout, Weights, span_lanes
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import loop, stack
from mlx_run.quant.jit.kernel import Bytes, Float, Floats, Int, Ints, kernel
from mlx_run.quant.jit.values import F32, minimum


@kernel
def look_up(
    token: Int,
    ids: Ints,
    codes: Bytes,
    second: Bytes,
    third: Bytes,
    rows: Int,
    columns: Int,
    factor: Float,
    out: Floats,
    *,
    layout: Layout,
) -> None:
    weights, lanes = Weights(layout, [codes, second, third], rows * columns), span_lanes(target().lanes)
    turned = stack(F32, weights.span)
    with loop(columns, step=weights.span) as column:
        span = weights.read(ids[token] * columns + column)
        for index in range(layout.unit):
            turned[index * lanes] = span.weight(index) * factor
        with loop(minimum(columns - column, weights.span)) as at:
            out[token * columns + column + at] = turned[at % layout.unit * lanes + at // layout.unit]
