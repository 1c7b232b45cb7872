"""Kernels whose task is one row: norms, activations, rotation and the sum over experts."""

import math
from collections.abc import Callable

from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, when
from mlx_run.quant.jit.kernel import Float, Floats, Int, Words, kernel
from mlx_run.quant.jit.numbers import exp, normal_cdf, sigmoid
from mlx_run.quant.jit.values import F32, I64, Pointer, Value, call, fma, maximum, minimum, where
from mlx_run.quant.jit.vectors import Part, gather, parts, pieces, total

FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
}


def _gegelu(gate: Value, up: Value, limit: Value) -> Value:
    gate = minimum(gate, limit)
    return gate * sigmoid(1.702 * gate) * (maximum(minimum(up, limit), -limit) + 1)


GATES: dict[str, Callable[[Value, Value, Value], Value]] = {
    "swiglu": lambda gate, up, _: FUNCTIONS["silu"](gate) * up,
    "geglu": lambda gate, up, _: FUNCTIONS["gelu_tanh"](gate) * up,
    "gegelu": _gegelu,
    "gegelu_halves": _gegelu,
}


def _mean(size: Value, term: Callable[[Part], Value]) -> Value:
    sums = Variable((F32 * target().lanes)(0))
    for part in parts(size):
        sums.value += term(part)
    return total(sums.value) / size.to(F32)


def _plus(x: Value, part: Part, bias: Pointer) -> Value:
    result = Variable(x)
    with when(bias.exists()):
        result.value += part.load(bias)
    return result.value


def normalise(x: Pointer, weight: Pointer, bias: Pointer | None, eps: Value, out: Pointer, size: Value) -> None:
    centre = F32(0) if bias is None else _mean(size, lambda part: part.load(x))

    def square(part: Part) -> Value:
        deviation = part.only(part.load(x) - centre)
        return deviation * deviation

    factor = 1 / call("llvm.sqrt", F32, _mean(size, square) + eps)
    for part in parts(size):
        y = (part.load(x) - centre) * factor * part.load(weight)
        part.store(out, y if bias is None else y + part.load(bias))


@kernel
def add_norm(
    row: Int,
    stream: Floats,
    branch: Floats,
    branch_bias: Floats,
    scale: Float,
    branch_weight: Floats,
    branch_eps: Float,
    gain: Floats,
    summed: Floats,
    weight: Floats,
    bias: Floats,
    eps: Float,
    out: Floats,
    size: Int,
    *,
    centred: bool,
) -> None:
    """Without a branch, `summed` must be the stream. Without a weight, it is the only result."""
    start = row * size
    with when(branch.exists()):
        total_gain = Variable(F32(1))
        with when(gain.exists()):
            total_gain.value = gain[0]
        for part in parts(size):
            part.store(summed + start, _plus(part.load(branch + start), part, branch_bias))
        with when(branch_weight.exists()):
            normalise(summed + start, branch_weight, None, branch_eps, summed + start, size)
        for part in parts(size):
            added = fma(part.load(summed + start), scale, part.load(stream + start))
            part.store(summed + start, added * total_gain.value)
    with when(weight.exists()):
        normalise(summed + start, weight, bias if centred else None, eps, out + start, size)


@kernel
def activate(
    row: Int, x: Floats, size: Int, bias: Floats, experts: Words, limit: Float, out: Floats, *, kind: str
) -> None:
    """With `experts`, each row has its expert's bias."""
    out_size, bias_start = size // 2 if kind in GATES else size, Variable(I64(0))
    with when(experts.exists() & bias.exists()):
        bias_start.value = experts[row].to(I64) * size

    def read(like: Part, start: Value) -> Value:
        part = Part(start, None if like.size is None else size, like.lanes)
        return _plus(part.load(x + row * size), part, bias + bias_start.value)

    for part in parts(out_size):
        start = size.type(part.start)
        if kind == "gegelu":
            low, high = read(part, 2 * start), read(part, 2 * start + part.lanes)
            gate, up = (low.pick(range(i, 2 * part.lanes, 2), high) for i in range(2))
            y = GATES[kind](gate, up, limit)
        elif kind in GATES:
            y = GATES[kind](read(part, start), read(part, start + out_size), limit)
        else:
            y = FUNCTIONS[kind](read(part, start))
        part.store(out + row * out_size, y)


@kernel
def gate(row: Int, x: Floats, size: Int, source: Floats, stride: Int, start: Int, out: Floats, *, kind: str) -> None:
    for part in parts(size):
        factor = FUNCTIONS[kind](part.load(source + (row * stride + start)))
        part.store(out + row * size, part.load(x + row * size) * factor)


@kernel
def soft_cap(row: Int, x: Floats, size: Int, cap: Float, out: Floats) -> None:
    for part in parts(size):
        power = exp(part.load(x + row * size) * (2 / cap))
        part.store(out + row * size, (power - 1) / (power + 1) * cap)


@kernel
def rotate(
    token: Int,
    x: Floats,
    cos: Floats,
    sin: Floats,
    gains: Floats,
    weight: Floats,
    normed: Int,
    width: Int,
    eps: Float,
    out: Floats,
    heads: Int,
    turning: Int,
    *,
    partners: bytes,
) -> None:
    """The first `turning` heads turn, after an RMSNorm of the first `width` numbers of the first `normed` heads."""
    places = memoryview(partners).cast("I").tolist()
    size, lanes = len(places), target().lanes
    with loop(heads) as head:
        source, result = (array + (token * heads + head) * size for array in (x, out))
        for piece in pieces(size):
            piece.store(result, piece.load(source))
        with when(head < normed):
            normalise(source, weight + head * width, None, eps, result, width)
        with when(head < turning):
            gain = Variable(F32(1))
            with when(gains.exists()):
                gain.value = gains[token * turning + head]
            values = [piece.load(result) for piece in pieces(size)]
            for i, piece in enumerate(pieces(size)):
                partner = gather(values, places[i * lanes : (i + 1) * lanes])
                turned = fma(values[i], piece.load(cos + token * size), partner * piece.load(sin + token * size))
                piece.store(result, turned * gain.value)


@kernel
def mix(
    token: Int,
    outputs: Floats,
    chosen: Words,
    count: Int,
    weights: Floats,
    columns: Int,
    biases: Floats,
    apart: Floats,
    out: Floats,
    size: Int,
) -> None:
    """The weighted sum of a token's `count` rows, and of its row `apart`, whose weight is any column left over."""
    weights, first = weights + token * columns, token * count
    for part in parts(size):
        mixed = Variable((F32 * part.lanes)(0))
        with when(apart.exists()):
            mixed.value = part.load(apart + token * size) * where(columns > count, weights[columns - 1], 1)
        with loop(count) as i:
            output = Variable(part.load(outputs + (first + i) * size))
            with when(biases.exists()):
                output.value += part.load(biases + chosen[first + i].to(I64) * size)
            mixed.value = fma(output.value, weights[i], mixed.value)
        part.store(out + token * size, mixed.value)
