"""The routers' rules in plain MLX."""

import mlx.core as mx

from mlx_run.archs.ops.specs import Routing


def route(logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
    if routing.rule == "sparsemixer":
        chosen, weights = _sparsemixer(logits, routing)
    else:
        shares = mx.sigmoid(logits) if routing.rule == "sigmoid" else mx.softmax(logits, axis=-1)
        ranking = logits if routing.bias is None else shares + routing.bias
        chosen = mx.argsort(-ranking, axis=-1)[:, : routing.count]
        weights = mx.take_along_axis(shares, chosen, axis=-1)
        if routing.normalise:
            weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-20)
    weights = weights * routing.scale
    if routing.shared is not None:
        one_more = [(0, 0), (0, 1)]
        return mx.pad(chosen, one_more, constant_values=routing.shared), mx.pad(weights, one_more, constant_values=1)
    return chosen, weights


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
