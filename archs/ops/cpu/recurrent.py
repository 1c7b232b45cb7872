"""The convolution and the gated delta net, for one sequence."""

import math

from mlx_run.archs.ops.cpu.rowwise import FUNCTIONS, normalise
from mlx_run.archs.ops.recurrent import UNIT_EPS
from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, stack, when
from mlx_run.quant.jit.kernel import Float, Floats, Int, kernel
from mlx_run.quant.jit.numbers import exp, sigmoid
from mlx_run.quant.jit.values import F32, Index, Pointer, Value, call, fma, maximum, where
from mlx_run.quant.jit.vectors import Part, parts, total, unzip

CONVOLUTIONS = ("silu", "gated")


def _either(condition: Value, then: Pointer, otherwise: Pointer) -> Pointer:
    addresses = (Value(pointer.type, pointer.name) for pointer in (then, otherwise))
    return Pointer(then.element, where(condition, *addresses).name)


@kernel
def convolve(
    token: Int,
    x: Floats,
    stride: Int,
    tokens: Int,
    history: Floats,
    out: Floats,
    new_history: Floats,
    taps: Floats,
    channels: Int,
    *,
    kind: str,
    reach: int,
) -> None:
    """The `reach - 1` tasks after the last token write the new history."""

    def read(part: Part, row: Value) -> Value:
        """The input of a token; those before the first are the history."""
        numbers = Variable(part.load(_either(row < 0, history + (row + reach - 1) * channels, x + row * stride)))
        if kind == "gated":
            with when(row >= 0):
                numbers.value *= part.load(x + (row * stride + 2 * channels))
        return numbers.value

    with when(token < tokens):
        for part in parts(channels):
            starts = (part.start * reach + i * part.lanes for i in range(reach))
            end = None if part.size is None else channels * reach
            y = (F32 * part.lanes)(0)
            for i, tap in enumerate(unzip([Part(start, end, part.lanes).load(taps) for start in starts])):
                y = fma(read(part, token + (i + 1 - reach)), tap, y)
            y = y * part.load(x + (token * stride + channels)) if kind == "gated" else FUNCTIONS[kind](y)
            part.store(out + token * channels, y)
    with when(token >= tokens):
        for part in parts(channels):
            part.store(new_history + (token - tokens) * channels, read(part, token + (1 - reach)))


def _dot(a: Pointer, b: Pointer, size: Index) -> Value:
    sums = Variable((F32 * target().lanes)(0))
    for part in parts(size):
        sums.value = fma(part.load(a), part.load(b), sums.value)
    return total(sums.value)


def _scale_to(length: float, source: Pointer, out: Pointer, size: int) -> None:
    factor = length / call("llvm.sqrt", F32, _dot(source, source, size) + UNIT_EPS)
    for part in parts(size):
        part.store(out, part.load(source) * factor)


@kernel
def delta(
    head: Int,
    u: Floats,
    x: Floats,
    stride: Int,
    tokens: Int,
    state: Floats,
    out: Floats,
    new_state: Floats,
    rates: Floats,
    step_bias: Floats,
    weight: Floats,
    eps: Float,
    *,
    key_heads: int,
    heads: int,
    size: int,
    tiled: bool,
) -> None:
    """A head's state lies as [tiles of values, keys, tile], so no sum crosses lanes and a tile stays in the cache."""
    tile, width = F32 * math.gcd(size, 4 * target().lanes), (2 * key_heads + heads) * size
    key_head = head % key_heads if tiled else head // (heads // key_heads)
    query, key = stack(F32, size), stack(F32, size)

    with loop(size, step=tile.lanes) as column, loop(tokens) as token:
        row, gates = u + token * width, x + ((token + 1) * stride - 2 * heads + head)
        _scale_to(size**-0.5, row + key_head * size, query, size)
        _scale_to(1, row + (key_heads + key_head) * size, key, size)
        step = gates[heads] + step_bias[head]
        decay = exp(rates[head] * (maximum(step, 0) + call("log1pf", F32, exp(-abs(step)))))

        start = (head * size + column) * size
        before, after = (_either(token > 0, new_state, state) + start).view(tile), (new_state + start).view(tile)
        recalled, answer = Variable(tile(0)), Variable(tile(0))
        with loop(size) as i:
            recalled.value = fma(before[i], key[i], recalled.value)
            answer.value = fma(before[i], query[i], answer.value)
        value = (row + ((2 * key_heads + head) * size + column)).load(tile.lanes)
        change = (value - recalled.value * decay) * sigmoid(gates[0])
        with loop(size) as i:
            after[i] = fma(change, key[i], before[i] * decay)
        out[(token * heads + head) * size + column] = fma(change, _dot(key, query, size), answer.value * decay)

    with loop(tokens) as token:
        result, z = out + (token * heads + head) * size, x + (token * stride + width + head * size)
        normalise(result, weight, None, eps, result, head.type(size))
        for part in parts(size):
            part.store(result, part.load(result) * FUNCTIONS["silu"](part.load(z)))
