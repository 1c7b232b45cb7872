"""Moving numbers between MLX and the float64 references."""

import mlx.core as mx
import numpy as np

# Half a unit in the last place, and a little for the float32 arithmetic before the rounding.
ROUNDING = {mx.float32: 4e-6, mx.float16: 5e-4, mx.bfloat16: 4e-3}


def normal(*shape, dtype=mx.float32, seed=0):
    return mx.array(np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)).astype(dtype)


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def assert_rounded(got, want, dtype, floor=2e-6):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    np.testing.assert_allclose(wide(got), want, rtol=ROUNDING[dtype], atol=floor, equal_nan=False)
