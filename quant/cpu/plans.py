"""What the two product kernels share: which token meets which matrix."""

from functools import lru_cache
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.cpu.layout import Layout, Weights
from mlx_run.quant.jit.control import Variable, loop, when
from mlx_run.quant.jit.kernel import Bytes, Float, Floats, Int, Ints, Words, kernel
from mlx_run.quant.jit.target import Target
from mlx_run.quant.jit.values import I64, Index, Pointer, Value
from mlx_run.quant.jit.vectors import Part, aligned, ceil_div

Array = mx.array | NDArray[Any]

Plan = tuple[NDArray[np.int64], NDArray[np.int64], int]
"""The products, each of a token and a matrix, in order of matrix; the blocks into which that is cut; how many."""

_BLOCK_FIELDS = 3


class Product(NamedTuple):
    """A product kernel's arguments. Product p takes token p // `fan_out`, and writes to row p of `out`."""

    order: Ints
    blocks: Ints
    block_count: Int
    fan_out: Int
    records: Words
    token_words: Int
    chain_size: Int
    out: Floats
    out_size: Int
    out_start: Int
    codes: Bytes
    second: Bytes
    third: Bytes
    size: Int
    rows: Int
    columns: Int
    factor: Float
    task_rows: Int

    def weights(self, layout: Layout) -> Weights:
        return Weights(layout, [self.codes, self.second, self.third], self.size)

    def task(self, number: Value) -> "Task":
        tasks = ceil_div(self.rows, self.task_rows)
        block, row = self.blocks + number // tasks * _BLOCK_FIELDS, number % tasks * self.task_rows
        return Task(self, block[0] * self.rows, row, self.order + block[1], block[2])


class Task(NamedTuple):
    """Some rows of one matrix, from `row` on, times a block of tokens."""

    product: Product
    rows_before: Value
    """In the earlier matrices of the stack."""
    row: Value
    order: Pointer
    tokens: Value

    def records(self, token: Index) -> Pointer:
        return aligned(self.product.records) + self.order[token] // self.product.fan_out * self.product.token_words

    def store(self, token: Index, row: Value, results: Value) -> None:
        product = self.product
        out = product.out + (self.order[token] * product.out_size + product.out_start)
        Part(row, product.rows, results.lanes).store(out, results * product.factor)


@kernel
def _sort(_: Int, matrix_of: Words, products: Int, matrices: Int, block: Int, order: Ints, blocks: Ints) -> None:
    """The last word of `order` gets the number of blocks."""
    placed, made = Variable(I64(0)), Variable(I64(0))
    with loop(matrices) as matrix:
        first = placed.value
        with loop(products) as product, when(matrix_of[product].to(I64).equals(matrix)):
            order[placed.value] = product
            placed.value += 1
        share = placed.value - first
        with loop(pieces := ceil_div(share, block)) as piece:
            start, end = share * piece // pieces, share * (piece + 1) // pieces
            for i, number in enumerate((matrix, first + start, end - start)):
                blocks[made.value * _BLOCK_FIELDS + i] = number
            made.value += 1
    order[products] = made.value


def make_plan(target: Target, matrix_of: Array, matrices: int, block: int) -> Plan:
    """`matrix_of` is uint32, with an element for each product. A block has at most `block` of them."""
    products = matrix_of.size
    order, blocks = np.empty(products + 1, np.int64), np.empty((matrices + products // block) * _BLOCK_FIELDS, np.int64)
    _sort(target)(1, matrix_of, products, matrices, block, order, blocks)
    return order, blocks, order.item(products)


@lru_cache(maxsize=256)
def regular_plan(target: Target, products: int, matrices: int, block: int) -> Plan:
    """The products take the matrices in turn."""
    return make_plan(target, np.arange(products, dtype=np.uint32) % matrices, matrices, block)
