"""The routers' rules as a kernel."""

import math
from collections.abc import Callable

from mlx_run.quant.jit.assembly import target
from mlx_run.quant.jit.control import Variable, loop, when
from mlx_run.quant.jit.kernel import Float, Floats, Int, Words, kernel
from mlx_run.quant.jit.numbers import exp, sigmoid
from mlx_run.quant.jit.values import F32, I64, U32, Pointer, Value, maximum, where
from mlx_run.quant.jit.vectors import parts, total


def _first_largest(values: Pointer, size: Value) -> Value:
    """Always a valid index, even among NaNs."""
    index, largest = Variable(I64(0)), Variable(values[0])
    with loop(size) as i:
        index.value = where(values[i] > largest.value, i, index.value)
        largest.value = maximum(largest.value, values[i])
    return index.value


@kernel
def route(
    token: Int,
    logits: Floats,
    size: Int,
    bias: Floats,
    count: Int,
    scale: Float,
    jitter: Float,
    shared: Int,
    scratch: Floats,
    chosen: Words,
    weights: Floats,
    *,
    rule: str,
    normalise: bool,
) -> None:
    """`scratch` is shaped like the logits. `shared` is negative if there is no such expert."""
    row = token * where(shared < 0, count, count + 1)
    logits, ranking, chosen, weights = logits + token * size, scratch + token * size, chosen + row, weights + row

    def exp_sum(values: Pointer, top: Value, is_left_out: Callable[[Value], Value] | None = None) -> Value:
        sums = Variable((F32 * target().lanes)(0))
        for part in parts(size):
            powers = exp(part.load(values) - top)
            sums.value += part.only(where(is_left_out(part.load(logits)), 0, powers) if is_left_out else powers)
        return total(sums.value)

    if rule == "softmax":
        top = logits[_first_largest(logits, size)]
        whole = exp_sum(logits, top)

    def share(logit: Value) -> Value:
        return exp(logit - top) / whole if rule == "softmax" else sigmoid(logit)

    for part in parts(size):
        part.store(ranking, part.load(logits))
        if rule != "sparsemixer":
            with when(bias.exists()):
                part.store(ranking, share(part.load(logits)) + part.load(bias))

    summed = Variable(F32(1e-20))
    with loop(count) as place:
        expert = _first_largest(ranking, size)
        best = logits[expert]
        if rule == "sparsemixer":
            weight = 1 / exp_sum(ranking, best, lambda logit: (best - logit) / maximum(abs(logit), best) > 2 * jitter)
        else:
            weight = share(best)
        chosen[place], weights[place], ranking[expert] = expert.to(U32), weight, -math.inf
        summed.value += weight
    with loop(count) as place:
        weights[place] *= scale / summed.value if normalise and rule != "sparsemixer" else scale
    with when(shared >= 0):
        chosen[count], weights[count] = shared.to(U32), 1
