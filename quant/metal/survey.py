"""Trying the product kernels without a model."""

import mlx.core as mx

from mlx_run.quant.metal import race
from mlx_run.quant.metal.products import MetalProducts
from mlx_run.quant.metal.samples import random_weights
from mlx_run.quant.planes import PLANES, Planes

COMMON = [PLANES[name] for name in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")]


def try_products(products: MetalProducts) -> None:
    """A call is enough to start a kernel's check; no result is needed."""
    dtype = products.dtype
    fused = tuple(random_weights(form, (8, 256), dtype) for form in COMMON)
    stack = (random_weights(PLANES["Q3_K"], (8, 8, 256), dtype),)
    for tokens in (1, 8, 32):
        products.linear(mx.zeros((tokens, 256), dtype), fused)
        products.gather(mx.zeros((8 * tokens, 1, 256), dtype), stack, None, mx.zeros(8 * tokens, mx.uint32))
    products.lookup(fused[-1], mx.zeros(1, mx.uint32))


def races(dtype: mx.Dtype) -> dict[Planes, race.Times]:
    """Afresh, for the common types and those that a model has had here. In other dtypes, the next load races again."""
    products, met = MetalProducts(dtype), race.forget()
    return {form: products.race(form) for form in PLANES.values() if form in COMMON or form.name in met}
