"""Trying every kernel without a model, at the widths and with the settings of published ones."""

import mlx.core as mx

from mlx_run.archs.ops.metal.delta import try_delta
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    Branch,
    Convolution,
    LayerCache,
    Norm,
    Rotation,
    Routing,
    Span,
)
from mlx_run.quant.forms import DENSE
from mlx_run.quant.metal.survey import try_products
from mlx_run.quant.packed import Packed

HIDDEN = 3072
HEAD_SIZE = 128


def survey(dtype: mx.Dtype) -> dict[str, str | None]:
    """For each kernel, why it failed its check, or None. A call is enough to start one; no result is needed."""
    ops = MetalOps(dtype)
    stream, x, weight = mx.zeros((1, HIDDEN)), mx.zeros((1, HIDDEN), dtype), mx.zeros(HIDDEN)
    for norm, bias in ((Norm(weight, None, 1e-5), None), (Norm(weight, weight, 1e-5), mx.zeros(HIDDEN, dtype))):
        ops.norm(stream, norm)
        ops.add_norm(stream, Branch(x, bias), norm)
    ops.activate(x, Activation("swiglu"))
    for activation in (Activation("gegelu", 20), Activation("gelu_tanh")):
        ops.activate(x, activation, mx.zeros(HIDDEN, dtype))

    heads, waves = mx.zeros((1, 48, HEAD_SIZE), dtype), mx.zeros((1, HEAD_SIZE))
    for head_norm in (None, Norm(mx.zeros((40, HEAD_SIZE)), None, 1e-6)):
        ops.rotate(heads, Rotation(waves, waves, mx.zeros(HEAD_SIZE, mx.uint32)), 40, head_norm)
    ops.softmax(heads, 1.0, causal=True)
    ops.softmax(heads, 1.0, mask=mx.zeros(heads.shape[1:], mx.bool_))
    ops.softmax(mx.zeros((4, 1, 1), dtype), 1.0, causal=True)

    ops.exact_linear(x, Packed(DENSE, mx.zeros((16, HIDDEN))))
    ops.route(mx.zeros((1, 16)), Routing("sparsemixer", 2))
    ops.route(mx.zeros((1, 64)), Routing("sigmoid", 4, bias=mx.zeros(64), shared=64))
    ops.route(mx.zeros((1, 128)), Routing("softmax", 8))
    ops.mix(mx.zeros((8, HIDDEN), dtype), mx.zeros((1, 8), mx.uint32), mx.zeros((1, 9), dtype), None, x)

    spans = [Span(LayerCache(mx.zeros((4, 8, HEAD_SIZE), dtype)), 0, 1)] * 2
    ops.attend_stored(mx.zeros((2, 4 * HEAD_SIZE), dtype), spans, AttentionSpec(4, 2, HEAD_SIZE, 1.0), None)
    ops.convolve_run(x, mx.zeros((3, HIDDEN), dtype), Convolution(mx.zeros((HIDDEN, 4)), "silu"))
    try_delta(ops.delta_run, dtype)
    try_products(ops)
    return {name: kernel.problem for name, kernel in ops.kernels.items()}
