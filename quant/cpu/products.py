"""`Products` by compiled kernels. Every call computes at once, and activations are always float32."""

import math
from collections.abc import Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from mlx_run.quant.cpu.layout import Layout
from mlx_run.quant.cpu.lookup import look_up
from mlx_run.quant.cpu.memory import Arena, Scratch, output
from mlx_run.quant.cpu.operand import Operand
from mlx_run.quant.cpu.plans import Array
from mlx_run.quant.jit.target import Target, host
from mlx_run.quant.packed import Fused, Packed
from mlx_run.quant.planes import Planes
from mlx_run.quant.products import Products

Out = TypeVar("Out", bound=Array)

REUSED_OUTPUTS = 128 << 20  # bytes; by default, MLX keeps less than one layer makes of a prompt


class CpuProducts(Products):
    lazy = False

    def __init__(self, dtype: mx.Dtype, target: Target | None = None, *, rounds: bool = False) -> None:
        """If it `rounds`, products may take their activations as int8 or bfloat16. Otherwise all is float32."""
        super().__init__(dtype)
        self._rounds = rounds
        self.activation_dtype = mx.float32
        self.target = target or host()
        self._operands: WeakKeyDictionary[Packed, Operand] = WeakKeyDictionary()
        self.scratch = Scratch()
        mx.set_cache_limit(max(mx.set_cache_limit(0), REUSED_OUTPUTS))

    def dense_dtype(self, stored: mx.Dtype) -> mx.Dtype:
        """Any 16-bit type is as good as another, and widening it to float32 would change no result."""
        return stored if stored.size == 2 else self.dtype

    def allocate(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        return Arena(math.prod(shape) * dtype.size).take(shape, dtype)

    def slowdown(self, form: Planes) -> float:
        """Decoding is bound by memory, and prompts take the same time in either form."""
        return form.row_bytes(256, self.dtype) / form.wider.row_bytes(256, self.dtype)

    def lookup(self, table: Packed, ids: mx.array) -> mx.array:
        (count, columns), rows = table.shape, np.asarray(ids).astype(np.int64)
        if not 0 <= rows.min() <= rows.max() < count:
            raise IndexError(f"an id is outside a table of {count} rows")
        out = output(len(rows), columns)
        kernel = look_up(self.target, layout=Layout.of(table))
        kernel(len(rows), rows, *[*table.arrays, None, None][:3], count, columns, table.factor, out)
        return out

    def linear(self, x: mx.array, weights: Fused, bias: mx.array | None = None) -> mx.array:
        operands = self.operands(weights)
        return self.product(x, operands, output(x.shape[0], width(operands)), bias)

    def exact_linear(self, x: mx.array, weight: Packed) -> mx.array:
        return self.linear(x, (weight,))  # activations are never rounded for float32 weights

    def per_head(self, x: mx.array, weight: Packed) -> mx.array:
        return self.product(x, self.operands((weight,)), output(*x.shape[:2], weight.shape[1]))

    def operands(self, weights: Fused) -> list[Operand]:
        known = self._operands
        return [
            known.get(weight) or known.setdefault(weight, Operand(weight, self.target, self._rounds))
            for weight in weights
        ]

    def product(
        self, x: Array, operands: list[Operand], out: Out, bias: mx.array | None = None, matrix_of: Array | None = None
    ) -> Out:
        """Fill `out` with the operands' results, side by side."""
        size, start = width(operands), 0
        for operand in operands:
            operand.multiply(x, matrix_of, out, size, start)
            start += operand.rows
        if bias is not None:
            rows = np.asarray(out).reshape(-1, size)
            rows += np.asarray(bias)
        return out


def width(operands: list[Operand]) -> int:
    return operands[0].rows if len(operands) == 1 else sum(operand.rows for operand in operands)
