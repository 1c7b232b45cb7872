"""The convolution and the gated delta net in plain MLX, for one sequence."""

from typing import cast

import mlx.core as mx

from mlx_run.archs.ops.elementwise import FUNCTIONS, gated
from mlx_run.archs.ops.specs import Convolution, DeltaRule

UNIT_EPS = 1e-6
"""Added to the sum of squares of a query or key."""


def convolve(x: mx.array, history: mx.array, convolution: Convolution) -> tuple[mx.array, mx.array]:
    (channels, reach), tokens, is_gated = convolution.taps.shape, len(x), convolution.kind == "gated"
    inputs = x[:, :channels] * x[:, 2 * channels : 3 * channels] if is_gated else x[:, :channels]
    rows = mx.concatenate([history, inputs])
    y = mx.conv1d(rows[None].astype(mx.float32), convolution.taps[..., None], groups=channels).squeeze(0)
    y = y * x[:, channels : 2 * channels] if is_gated else FUNCTIONS[convolution.kind](y)
    # A slice would keep all the rows of a prompt alive.
    return _together(y.astype(x.dtype), mx.take(rows, mx.arange(tokens, tokens + reach - 1), axis=0))


def delta(u: mx.array, x: mx.array, state: mx.array, rule: DeltaRule) -> tuple[mx.array, mx.array]:
    tokens, keys, heads, size = len(u), rule.key_heads, rule.value_heads, rule.size
    wide = u.astype(mx.float32).reshape(1, tokens, -1, size)
    unit = mx.fast.rms_norm(wide[:, :, : 2 * keys], None, UNIT_EPS / size) * size**-0.5
    q, k = unit[:, :, :keys] * size**-0.5, unit[:, :, keys:]
    if rule.tiled:
        q, k = (mx.tile(each, (1, 1, heads // keys, 1)) for each in (q, k))
    b, a = mx.split(x[None, :, -2 * heads :].astype(mx.float32), 2, axis=-1)
    decay = mx.exp(rule.rates * mx.logaddexp(a + rule.step_bias, 0))
    read, after = mx.fast.gated_delta_update(q, k, wide[:, :, 2 * keys :], decay, mx.sigmoid(b), state[None])
    normed = mx.fast.rms_norm(read, rule.norm.weight, rule.norm.eps).reshape(tokens, -1)
    z = x[:, u.shape[1] : u.shape[1] + heads * size]
    return _together(gated(z, normed, None, None, "silu").astype(x.dtype), after.squeeze(0))


def _together(y: mx.array, state: mx.array) -> tuple[mx.array, mx.array]:
    """Evaluating y evaluates the state: what a pass leaves unevaluated, no other thread can take up."""
    return cast(mx.array, mx.depends(y, state)), state
