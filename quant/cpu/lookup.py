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
        span = weights.at(ids[token] * columns + column).padded(weights.span).read(0)
        for index in range(layout.unit):
            turned[index * lanes] = layout.weight(span, index) * factor
        with loop(minimum(columns - column, weights.span)) as at:
            place = at % layout.unit * lanes + at // layout.unit if layout.is_consecutive else at
            out[token * columns + column + at] = turned[place]
