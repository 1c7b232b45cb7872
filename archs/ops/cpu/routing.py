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


RULES = ("softmax", "sigmoid", "sparsemixer")
OPTIONS = {"normalise", "scale", "bias", "jitter", "shared", "logit_bias", "expert_scales", "gates_shared"}


@kernel
def route(
    token: Int,
    given: Floats,
    size: Int,
    logit_bias: Floats,
    bias: Floats,
    expert_scales: Floats,
    count: Int,
    scale: Float,
    jitter: Float,
    scratch: Floats,
    chosen: Words,
    weights: Floats,
    *,
    rule: str,
    normalise: bool,
    shared: int | None,
    gates_shared: bool,
) -> None:
    """`scratch` has two rows of `size` experts for each token."""
    given, logits = given + token * (size + gates_shared), scratch + token * 2 * size
    ranking, chosen = logits + size, chosen + token * (count + (shared is not None))
    weights += token * (count + (shared is not None or gates_shared))
    for part in parts(size):
        part.store(logits, part.load(given))
        with when(logit_bias.exists()):
            part.store(logits, part.load(given) + part.load(logit_bias))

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
        with when(expert_scales.exists()):
            weights[place] *= expert_scales[chosen[place].to(I64)]
    if shared is not None:
        chosen[count] = shared
    if shared is not None or gates_shared:
        weights[count] = sigmoid(given[size]) if gates_shared else 1
