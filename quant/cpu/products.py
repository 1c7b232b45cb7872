"""`Products` by compiled kernels. Every call computes at once, and activations are always float32."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.cpu import matmul, tracing
from mlx_run.quant.cpu.arithmetic import choose_arithmetic
from mlx_run.quant.cpu.layout import Layout
from mlx_run.quant.cpu.lookup import look_up
from mlx_run.quant.cpu.memory import HUGE_PAGE, Arena, output
from mlx_run.quant.cpu.target import Target, host
from mlx_run.quant.packed import Fused, Packed
from mlx_run.quant.products import Products, Recipe
from mlx_run.quant.recipes import Repacking

Array = mx.array | NDArray[Any]

COMPILE_RECIPES_FROM = 1 << 16  # bytes; NumPy repacks a tiny model sooner than LLVM compiles
WEIGHT_ARENA = 64 * HUGE_PAGE
# A block's records should stay in the second-level cache while the matrix streams past.
BLOCK_BYTES = 400_000


class Plan(NamedTuple):
    """Products of a token and a matrix, sorted by matrix and cut into blocks."""

    blocks: NDArray[np.int64]
    block_count: int
    order: NDArray[np.int64]


class Operand:
    """A packed weight with all that a call needs worked out beforehand."""

    def __init__(self, weight: Packed, target: Target, exact: bool) -> None:
        *stack, self.rows, self.columns = weight.shape
        self.matrices, self.factor = math.prod(stack), weight.factor
        self.arrays = [
            None if array is None else memoryview(array) for array in (weight.codes, weight.scales, weight.biases)
        ]
        arithmetic = choose_arithmetic(Layout.of(weight), target, exact)
        self.words = -(-self.columns // arithmetic.unit) * arithmetic.record_words
        self.block = min(max(BLOCK_BYTES // (4 * self.words) // 6 * 6, 48), matmul.MAX_BLOCK)
        self._tiles = -(-self.rows // (matmul.VECTORS * target.lanes))
        self._write_records = matmul.write_records(target, arithmetic=arithmetic)
        self._multiply = matmul.multiply(target, arithmetic=arithmetic)

    def multiply(self, x: Array, tokens: int, plan: Plan, out: Array, out_size: int, out_start: int) -> None:
        records = np.empty(tokens * self.words, np.uint32)
        self._write_records(tokens, x, records, self.columns)
        blocks, block_count, order = plan
        self._multiply(
            block_count * self._tiles,
            *(blocks, block_count, order, len(order) // tokens, records),
            *self.arrays,
            *(self.rows, self.columns, self.factor, out, out_size, out_start),
        )


class CpuProducts(Products):
    lazy = False

    def __init__(self, dtype: mx.Dtype, target: Target | None = None) -> None:
        super().__init__(dtype)
        self.activation_dtype = mx.float32
        self.target = target or host()
        self._operands: WeakKeyDictionary[Packed, Operand] = WeakKeyDictionary()
        self._arena: Arena | None = None

    def dense_dtype(self, stored: mx.Dtype) -> mx.Dtype:
        """Any 16-bit type is as good as another, and widening it to float32 would change no result."""
        return stored if stored.size == 2 else self.dtype

    def allocate(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        return Arena(math.prod(shape) * dtype.size).take(shape, dtype)

    def allocate_weight(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        """A model's weights are freed together, so they can share pages."""
        nbytes = math.prod(shape) * dtype.size
        if self._arena is None or self._arena.room < nbytes:
            self._arena = Arena(max(nbytes, WEIGHT_ARENA))
        return self._arena.take(shape, dtype)

    def repack(self, recipe: Recipe, blocks: NDArray[Any], outputs: Sequence[NDArray[Any]]) -> None:
        if isinstance(recipe, Repacking) and recipe.is_plain_numpy and blocks.nbytes >= COMPILE_RECIPES_FROM:
            kernel = tracing.repack(self.target, recipe=recipe, size=blocks.shape[1])
            kernel(1, blocks, len(blocks), *[*outputs, None, None][:3])
        else:
            super().repack(recipe, blocks, outputs)

    def lookup(self, table: Packed, ids: mx.array) -> mx.array:
        (count, columns), rows = table.shape, np.asarray(ids).astype(np.int64)
        if not 0 <= rows.min() <= rows.max() < count:
            raise IndexError(f"an id is outside a table of {count} rows")
        out = output(len(rows), columns)
        kernel = look_up(self.target, layout=Layout.of(table))
        kernel(len(rows), rows, table.codes, table.scales, table.biases, columns, table.factor, out)
        return out

    def linear(self, x: mx.array, weights: Fused, bias: mx.array | None = None) -> mx.array:
        operands = self.operands(weights)
        return self.product(x, operands, output(x.shape[0], width(operands)), bias)

    def linear_heads(self, x: mx.array, weights: Fused, bias: mx.array | None, size: int) -> mx.array:
        operands = self.operands(weights)
        return self.product(x, operands, output(x.shape[0], width(operands) // size, size), bias)

    def exact_linear(self, x: mx.array, weight: Packed) -> mx.array:
        return self.linear(x, (weight,))

    def per_head(self, x: mx.array, weight: Packed) -> mx.array:
        (tokens, heads, _), (operand,) = x.shape, self.operands((weight,))
        out = output(tokens, heads, operand.rows)
        operand.multiply(
            x, tokens * heads, _regular_plan(self.target, tokens, heads, operand.block), out, operand.rows, 0
        )
        return out

    def operands(self, weights: Fused) -> list[Operand]:
        known = self._operands
        return [
            known.get(weight) or known.setdefault(weight, Operand(weight, self.target, self.dtype == mx.float32))
            for weight in weights
        ]

    def product(
        self, x: Array, operands: list[Operand], out: Any, bias: mx.array | None = None, plan: Plan | None = None
    ) -> Any:
        """Fill `out`. With a plan, it has a row for each product, and consecutive ones share a row of `x`."""
        tokens, size, start = x.shape[0], width(operands), 0
        for operand in operands:
            operand.multiply(x, tokens, plan or _regular_plan(self.target, tokens, 1, operand.block), out, size, start)
            start += operand.rows
        if bias is not None:
            rows = np.asarray(out).reshape(tokens, size)
            rows += np.asarray(bias)
        return out


def width(operands: list[Operand]) -> int:
    return operands[0].rows if len(operands) == 1 else sum(operand.rows for operand in operands)


def make_plan(target: Target, matrix_of: Array, matrices: int, block: int) -> Plan:
    """`matrix_of` is uint32, with an element for each product."""
    products = matrix_of.size
    blocks = np.empty((matrices + products // block) * matmul.BLOCK_FIELDS, np.int64)
    order, count = np.empty(products, np.int64), np.empty(1, np.int64)
    matmul.plan_blocks(target)(1, matrix_of, products, matrices, block, order, blocks, count)
    return Plan(blocks, count.item(), order)


@lru_cache(maxsize=256)
def _regular_plan(target: Target, tokens: int, matrices: int, block: int) -> Plan:
    """Each token meets each matrix in turn."""
    return make_plan(target, np.tile(np.arange(matrices, dtype=np.uint32), tokens), matrices, block)
