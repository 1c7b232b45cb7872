"""The seam for matrix products. This class is MLX's own, which a Mac runs; `quant.cpu` overrides it on Linux."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_run.quant.packed import Fused, Packed
from mlx_run.quant.planes import Planes


class Products:
    lazy = True
    """Whether calls only build a graph, so that queueing the next step early hides work."""

    def __init__(self, dtype: mx.Dtype) -> None:
        self.dtype = dtype
        """Of scales and the attention cache."""
        self.activation_dtype = dtype

    def dense_dtype(self, stored: mx.Dtype) -> mx.Dtype:
        """The type in which to hold an unquantised matrix. MLX would promote a product of two types to float32."""
        return self.dtype

    def allocate(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        """Zeros, contiguous, for weights or a cache."""
        return mx.zeros(shape, dtype)

    def slowdown(self, form: Planes) -> float:
        """The time that products take in this form, as a multiple of that in `form.wider`. Infinite with no kernel."""
        return math.inf

    def lookup(self, table: Packed, ids: mx.array) -> mx.array:
        """Rows of a table, [ids, inputs], in float32."""
        return _times(table.form.decode([mx.take(array, ids, axis=0) for array in table.arrays]), table.factor)

    def linear(self, x: mx.array, weights: Fused, bias: mx.array | None = None) -> mx.array:
        """[tokens, inputs] to [tokens, outputs]. The bias has the activations' type."""
        y = _side_by_side([self.multiply(x, weight) for weight in weights])
        return y if bias is None else y + bias

    def exact_linear(self, x: mx.array, weight: Packed) -> mx.array:
        """`linear` in float32 throughout, with a dense float32 weight."""
        return x.astype(mx.float32) @ weight.codes.T

    def per_head(self, x: mx.array, weight: Packed) -> mx.array:
        """[tokens, heads, inputs] to [tokens, heads, outputs], with one matrix of the stack for each head."""
        by_head = as_row_matrices(x) if x.shape[0] == 1 else x.swapaxes(0, 1)
        return self.multiply(by_head, weight).swapaxes(0, 1)

    def multiply(self, x: mx.array, weight: Packed, transpose: bool = True) -> mx.array:
        """MLX's broadcasting product of `x` with the weight's transpose, or with the weight as it lies."""
        return _times(weight.form.multiply(x, weight.arrays, transpose), weight.factor)

    def gather(self, x: mx.array, weights: Fused, rows: mx.array | None, experts: mx.array) -> mx.array:
        """Row `rows[i]` of x [n, 1, inputs] times matrix `experts[i]` of the stacks.

        Without `rows`, x has a row for each of `experts`, which are sorted: Metal's fast case.
        """
        return _side_by_side([_times(w.form.gather(x, w.arrays, rows, experts), w.factor) for w in weights])


def as_row_matrices(x: mx.array) -> mx.array:
    """[rows, 1, inputs]. Metal's products would copy the same view made by indexing, for its stride on the new axis."""
    return x.reshape(-1, 1, x.shape[-1])


def _times(x: mx.array, factor: float) -> mx.array:
    return x if factor == 1 else x * factor


def _side_by_side(parts: list[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis=-1)
