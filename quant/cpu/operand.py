"""A packed weight made ready for the product kernels."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from mlx_run.quant.cpu import streamed, tiled
from mlx_run.quant.cpu.arithmetic import choose_arithmetic
from mlx_run.quant.cpu.layout import Layout, span_lanes
from mlx_run.quant.cpu.plans import Array, make_plan, regular_plan
from mlx_run.quant.cpu.records import chain_words, write_records
from mlx_run.quant.jit.launcher import Launch
from mlx_run.quant.jit.target import Target
from mlx_run.quant.jit.vectors import CACHE_LINE, ceil_div
from mlx_run.quant.packed import Packed


class _Method(NamedTuple):
    multiply: Launch
    by_chain: bool
    block: int
    tasks_in_block: int
    weight: tuple[object, ...]
    """The last of the kernel's arguments."""


class Operand:
    """All that can be is worked out once, since a decoding step makes a hundred calls."""

    def __init__(self, weight: Packed, target: Target, rounds: bool) -> None:
        *stack, self.rows, self._columns = weight.shape
        self._matrices, self._factor, self._target = math.prod(stack), weight.factor, target
        self._row_bytes = weight.nbytes // (self._matrices * self.rows)
        self._arrays = [*(memoryview(cast(Any, array)) for array in weight.arrays), None, None][:3]
        self._arithmetic = choose_arithmetic(Layout.of(weight), target, rounds)
        self._lanes = lanes = span_lanes(target.lanes)
        self._chain_size = chain_words(self._arithmetic, lanes, self._columns)
        self._token_words = ceil_div(self._columns, self._arithmetic.section) * lanes * self._chain_size
        self._write_records = write_records(target, arithmetic=self._arithmetic)

    @cached_property
    def _streamed(self) -> _Method:
        lanes = self._lanes
        task_rows = ceil_div(streamed.TASK_BYTES, self._row_bytes * lanes) * lanes
        return self._method(streamed.multiply, False, task_rows, streamed.MAX_TOKENS)

    @cached_property
    def _tiled(self) -> _Method:
        return self._method(tiled.multiply, True, tiled.REGISTERS * self._target.lanes, tiled.MAX_TOKENS)

    def _method(self, multiply: Callable[..., Launch], by_chain: bool, task_rows: int, max_tokens: int) -> _Method:
        size = self._matrices * self.rows * self._columns
        return _Method(
            multiply(self._target, arithmetic=self._arithmetic),
            by_chain,
            max_tokens,
            ceil_div(self.rows, task_rows),
            (*self._arrays, size, self.rows, self._columns, self._factor, task_rows),
        )

    def multiply(self, x: Array, matrix_of: Array | None, out: Array, out_size: int, out_start: int) -> None:
        """Write to columns of `out` from `out_start` on, one row for each element of `matrix_of`.

        Consecutive elements share a row of `x`, if it has fewer. Without them, the rows take the matrices in turn.
        """
        if x.shape[-1] != self._columns:
            raise ValueError(f"a matrix of {self._columns} columns cannot take rows of {x.shape[-1]}")
        tokens, matrices = x.size // self._columns, self._matrices
        products = tokens if matrix_of is None else matrix_of.size
        method = self._streamed if products <= streamed.MAX_TOKENS * matrices else self._tiled
        (multiply, by_chain, block, tasks, weight), words, chain = method, self._token_words, self._chain_size
        if matrix_of is None:
            plan = regular_plan(self._target, products, matrices, block)
        else:
            plan = make_plan(self._target, matrix_of, matrices, block)
        records = np.empty(tokens * words + CACHE_LINE // 4, np.uint32)
        self._write_records(tokens, x, self._columns, records, words, chain, by_chain)
        multiply(plan[2] * tasks, *plan, products // tokens, records, words, chain, out, out_size, out_start, *weight)
