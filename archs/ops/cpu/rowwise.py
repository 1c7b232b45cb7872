"""Kernels whose task is one row: norms, activations, rotation and the sum over experts."""

import math
from collections.abc import Callable

from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, when
from mlx_run.quant.jit.kernel import Float, Floats, Int, kernel
from mlx_run.quant.jit.numbers import normal_cdf, sigmoid
from mlx_run.quant.jit.values import F32, Pointer, Value, call, fma, maximum, minimum
from mlx_run.quant.jit.vectors import Part, gather, parts, pieces, total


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


def _normalise(x: Pointer, weight: Pointer, bias: Pointer | None, eps: Value, out: Pointer, size: Value) -> None:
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
    summed: Floats,
    weight: Floats,
    bias: Floats,
    eps: Float,
    out: Floats,
    size: Int,
    *,
    centred: bool,
) -> None:
    """Without a branch, `summed` must be the stream."""
    start = row * size
    with when(branch.exists()):
        for part in parts(size):
            added = _plus(part.load(branch + start), part, branch_bias)
            part.store(summed + start, fma(added, scale, part.load(stream + start)))
    _normalise(summed + start, weight, bias if centred else None, eps, out + start, size)


@kernel
def activate(
    row: Int, x: Floats, size: Int, bias: Floats, limit: Float, out: Floats, out_size: Int, *, kind: str
) -> None:
    def read(like: Part, start: Value) -> Value:
        part = Part(start, None if like.size is None else size, like.lanes)
        return _plus(part.load(x + row * size), part, bias)

    for part in parts(out_size):
        start = size.type(part.start)
        if kind == "swiglu":
            gate = read(part, start)
            y = gate * sigmoid(gate) * read(part, start + out_size)
        elif kind == "gegelu":
            low, high = read(part, 2 * start), read(part, 2 * start + part.lanes)
            gate, up = (minimum(low.pick(range(i, 2 * part.lanes, 2), high), limit) for i in range(2))
            y = gate * sigmoid(1.702 * gate) * (maximum(up, -limit) + 1)
        else:
            z = read(part, start)
            y = z * (normal_cdf(z) if kind == "gelu" else sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z * z * z)))
        part.store(out + row * out_size, y)


@kernel
def rotate(
    token: Int,
    x: Floats,
    cos: Floats,
    sin: Floats,
    weight: Floats,
    normed: Int,
    eps: Float,
    out: Floats,
    heads: Int,
    turning: Int,
    *,
    partners: bytes,
) -> None:
    """The first `turning` heads turn, after an RMSNorm of their first `normed` numbers if there is a weight."""
    places = memoryview(partners).cast("I").tolist()
    size, lanes = len(places), target().lanes
    with loop(heads) as head:
        source, result = (array + (token * heads + head) * size for array in (x, out))
        for piece in pieces(size):
            piece.store(result, piece.load(source))
        with when(head < turning):
            with when(weight.exists()):
                _normalise(source, weight + head * normed, None, eps, result, normed)
            values = [piece.load(result) for piece in pieces(size)]
            for i, piece in enumerate(pieces(size)):
                partner = gather(values, places[i * lanes : (i + 1) * lanes])
                turned = fma(values[i], piece.load(cos + token * size), partner * piece.load(sin + token * size))
                piece.store(result, turned)


@kernel
def mix(token: Int, outputs: Floats, weights: Floats, count: Int, out: Floats, size: Int) -> None:
    """The weighted sum of a token's `count` rows."""
    for part in parts(size):
        mixed = Variable((F32 * part.lanes)(0))
        with loop((token + 1) * count, start=token * count) as row:
            mixed.value = fma(part.load(outputs + row * size), weights[row], mixed.value)
        part.store(out + token * size, mixed.value)
