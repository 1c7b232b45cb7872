"""Arguments for checking the product kernels: small and ragged, and compiled to the same program as the real ones."""

from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_run.quant.forms import DENSE, Form
from mlx_run.quant.metal.kernel import CONSTANT_BELOW
from mlx_run.quant.metal.launches import WIDE_TILES_FROM, Product
from mlx_run.quant.packed import Packed
from mlx_run.quant.planes import Planes

# Enough to take each kernel round its loop again, and to end it part of the way through a turn.
WIDTHS = {"vectors": 1280, "strips": 1280, "tiles": 256}


def random_weights(form: Form, shape: tuple[int, ...], dtype: mx.Dtype, seed: int = 0) -> Packed:
    """Any bits for codes and whole-number scales. The generator is NumPy's, as MLX's holds a user's seed."""
    arrays, random = [], np.random.default_rng(seed)
    for width, each in form.widths(shape[-1], dtype):
        if mx.issubdtype(each, mx.floating):
            arrays.append(mx.array(random.standard_normal((*shape[:-1], width), np.float32)).astype(each))
        else:
            arrays.append(mx.array(random.integers(0, 256, (*shape[:-1], width * each.size), np.uint8)).view(each))
    if isinstance(form, Planes):  # so that no type's errors hide beside a neighbour's larger numbers
        arrays[1] = (arrays[1] * (4 / form.decode(arrays).abs().max())).astype(mx.float16)
    return Packed(form, arrays[0], tuple(arrays[1:]))


def product(call: Product) -> Iterator[tuple[Product]]:
    random, tile, dtype = np.random.default_rng(0), call.tile, call.x.dtype
    width, share = WIDTHS[tile.source], min(call.share, WIDE_TILES_FROM + 1)
    stack: tuple[int, ...] = (min(call.weights[0].shape[0], CONSTANT_BELOW),) if call.x.ndim == 3 else ()
    leading, rows, experts = (share, *stack), None, None
    if call.experts is not None:
        count = call.experts.size
        if count >= CONSTANT_BELOW:
            stack = (max(3, -(-CONSTANT_BELOW // share)),)
            count = share * stack[0]
        leading, chosen = (count, 1), random.integers(0, stack[0], count)
        experts = mx.array(np.sort(chosen) if call.rows is None else chosen).astype(call.experts.dtype)
        rows = None if call.rows is None else mx.array(random.permutation(count)).astype(call.rows.dtype)

    def like(seed: int, weight: Packed) -> Packed:
        if isinstance(weight.form, Planes):
            return replace(random_weights(weight.form, (*stack, tile.outputs + 3, width), dtype, seed), factor=0.5)
        return random_weights(DENSE, (*stack, min(weight.shape[-2], tile.outputs + 3), width), dtype, seed)

    x = mx.array(random.standard_normal((*leading, width), np.float32)).astype(dtype)
    yield (Product(x, tuple(like(*part) for part in enumerate(call.weights, 1)), rows, experts),)


def lookup(table: Packed, ids: mx.array) -> Iterator[tuple[Packed, mx.array]]:
    random = np.random.default_rng(0)
    picked = mx.array(random.integers(0, 9, min(ids.size, CONSTANT_BELOW))).astype(ids.dtype)
    yield replace(random_weights(table.form, (9, 512), mx.float32), factor=0.5), picked
