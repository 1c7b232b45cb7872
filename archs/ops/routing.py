"""The routers' rules in plain MLX."""

import mlx.core as mx

from mlx_run.archs.ops.specs import Routing


def route(logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
    shared_weights = mx.sigmoid(logits[:, -1:]) if routing.gates_shared else mx.ones((len(logits), 1))
    if routing.gates_shared:
        logits = logits[:, :-1]
    if routing.logit_bias is not None:
        logits = logits + routing.logit_bias
    chosen, weights = {"softmax": _best, "sigmoid": _best, "sparsemixer": _sparsemixer}[routing.rule](logits, routing)
    weights = weights * routing.scale
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales[chosen]
    if routing.shared is not None:
        chosen = mx.pad(chosen, [(0, 0), (0, 1)], constant_values=routing.shared)
    if routing.columns[1] > routing.count:
        weights = mx.concatenate([weights, shared_weights], axis=-1)
    return chosen, weights


def _best(logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
    shares = mx.sigmoid(logits) if routing.rule == "sigmoid" else mx.softmax(logits, axis=-1)
    ranking = logits if routing.bias is None else shares + routing.bias
    chosen = mx.argsort(-ranking, axis=-1)[:, : routing.count]
    weights = mx.take_along_axis(shares, chosen, axis=-1)
    return chosen, weights / (weights.sum(axis=-1, keepdims=True) + 1e-20) if routing.normalise else weights


def _sparsemixer(logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
    chosen, weights, unchosen = [], [], logits
    for _ in range(routing.count):
        expert = unchosen.argmax(axis=-1, keepdims=True)
        best = mx.take_along_axis(logits, expert, axis=-1)
        outside = (best - logits) / mx.maximum(logits.abs(), best) > 2 * routing.jitter
        weights.append(1 / mx.where(outside, 0, mx.exp(unchosen - best)).sum(axis=-1, keepdims=True))
        chosen.append(expert)
        unchosen = mx.where(mx.arange(logits.shape[-1]) == expert, -mx.inf, unchosen)
    return mx.concatenate(chosen, axis=-1), mx.concatenate(weights, axis=-1)
