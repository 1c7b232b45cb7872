"""Products on a Mac's GPU: MLX's own for its forms, and our kernels for plane types."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlx_run.quant.forms import DENSE
from mlx_run.quant.metal import launches, race, samples
from mlx_run.quant.metal.kernel import Kernel
from mlx_run.quant.metal.launches import TILES, Product
from mlx_run.quant.packed import Fused, Packed
from mlx_run.quant.planes import Planes
from mlx_run.quant.products import Products


class MetalProducts(Products):
    may_race = True
    """If not, a type with no remembered result counts as a tie."""

    def __init__(self, dtype: mx.Dtype) -> None:
        super().__init__(dtype)
        plain = Products(dtype)
        plan, twin = partial(launches.product, plain), partial(Product.by, products=plain)
        self._products = {tile.source: Kernel(tile.source, plan, twin, samples.product) for tile in TILES}
        self._lookup = Kernel("lookup", launches.lookup, plain.lookup, samples.lookup)
        self._times: dict[Planes, race.Times] = {}

    @property
    def kernels(self) -> dict[str, Kernel[Any]]:
        return self._products | {kernel.name: kernel for kernel in vars(self).values() if isinstance(kernel, Kernel)}

    def slowdown(self, form: Planes) -> float:
        if form not in self._times:
            self._times[form] = race.recall(form, self.dtype) or (self.race(form) if self.may_race else race.TIE)
        return self._times[form].slowdown

    def race(self, form: Planes) -> race.Times:
        """Check and time the kernels for a type, on a copy of this object, so that a failure touches no other type."""
        trial = MetalProducts(self.dtype)
        weights = (samples.random_weights(form, (8, 256), self.dtype),)
        for tokens in (1, 8, race.PROMPT):
            trial.linear(mx.zeros((tokens, 256), self.dtype), weights)
        is_sound = launches.is_decoded(form) and not any(kernel.problem for kernel in trial.kernels.values())
        times = race.run(trial, form) if is_sound else race.FAILED
        mx.synchronize()  # or its matrices would still count against the model's room
        mx.clear_cache()
        race.remember(form, self.dtype, times)
        return times

    def lookup(self, table: Packed, ids: mx.array) -> mx.array:
        return self._lookup(table, ids)

    def linear(self, x: mx.array, weights: Fused, bias: mx.array | None = None) -> mx.array:
        if not _has_planes(weights):
            return super().linear(x, weights, bias)
        y = self._product(Product(x, weights))
        return y if bias is None else y + bias

    def per_head(self, x: mx.array, weight: Packed) -> mx.array:
        return self._product(Product(x, (weight,))) if _has_planes((weight,)) else super().per_head(x, weight)

    def multiply(self, x: mx.array, weight: Packed, transpose: bool = True) -> mx.array:
        """Planes come here only as small matrices under many rows, so they are decoded once, as `tiles` rounds them."""
        if isinstance(weight.form, Planes):
            codes, *scaling = (array.reshape(-1, array.shape[-1]) for array in weight.arrays)
            rows = self.lookup(Packed(weight.form, codes, tuple(scaling)), mx.arange(len(codes), dtype=mx.uint32))
            weight = Packed(DENSE, rows.astype(x.dtype).reshape(weight.shape), (), weight.factor)
        return super().multiply(x, weight, transpose)

    def gather(self, x: mx.array, weights: Fused, rows: mx.array | None, experts: mx.array) -> mx.array:
        if not _has_planes(weights):
            return super().gather(x, weights, rows, experts)
        return self._product(Product(x, weights, rows, experts))

    def _product(self, call: Product) -> mx.array:
        kernel = self._products[call.tile.source]
        was_sound, y = kernel.problem is None, kernel(call)
        if was_sound and kernel.problem:  # the twin is slow, so the next start takes the wider forms
            for weight in call.weights:
                if isinstance(weight.form, Planes):
                    race.remember(weight.form, self.dtype, race.FAILED)
        return y


def _has_planes(weights: Fused) -> bool:
    return any(isinstance(weight.form, Planes) for weight in weights)
