"""Choosing each matrix's form, and filling its arrays from files."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import mlx.core as mx
import numpy as np

from mlx_run.errors import UnsupportedError
from mlx_run.quant.files.decoders import Array
from mlx_run.quant.files.matrices import Matrix, Run, side_by_side
from mlx_run.quant.files.stored_types import DTYPES, StoredType
from mlx_run.quant.forms import DENSE, NVFP4, Affine, Form
from mlx_run.quant.packed import Fused, Packed, host_bytes
from mlx_run.quant.planes import Planes
from mlx_run.quant.products import Products
from mlx_run.quant.repack import q3_k
from mlx_run.quant.repack.bits import place
from mlx_run.quant.repack.recipes import exact_form, recipe

CHUNK_WEIGHTS = 1 << 22
"""The most that a thread moves at a time: within its cache, yet long against the time that it holds the GIL."""
SLICE_WEIGHTS = 1 << 22
"""What the device quantises or converts at a time."""
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CLEARLY_SLOWER = 1.25

Pieces = list[tuple[int, Run]]

_NUMBER_TYPES = {dtype: stored for stored, dtype in DTYPES.items()}


class Planner:
    """Decides each matrix's form. Its arrays have the right shapes but no memory; `Repacker` makes real ones."""

    def __init__(self, products: Products, quantize: int | None = None, compact: bool = False) -> None:
        """If `compact`, the smaller form is taken even where it is slower."""
        self.products, self.quantize, self.compact = products, quantize, compact
        self.nbytes = 0
        """Of all the matrices so far."""

    def form_of(self, stored: StoredType, columns: int, planes: bool = True) -> Form:
        """Without `planes`, it is one that stock MLX has."""
        form = stored.planes if planes and stored.planes and self.keeps(stored.planes) else stored.form
        if form is None:
            raise UnsupportedError(f"Weights of type {stored.name!r} are not supported; get another form of the model.")
        if self.products.dtype == mx.float32 and exact_form(stored)[0] == DENSE:
            form = DENSE  # any other would round
        if self.quantize and (form == DENSE or self.quantize < form.bits):
            form = Affine(self.quantize, 64)
        if isinstance(form, Affine) and columns % form.group:
            return DENSE if columns % 32 else replace(form, group=32)
        return form

    def keeps(self, planes: Planes) -> bool:
        """Whether a type is held as planes, and not in its wider form."""
        if self.products.dtype == mx.float32 and not planes.wider_is_exact:
            return True  # whatever it costs: float32 rounds nothing
        slowdown = self.products.slowdown(planes)
        return slowdown < (np.inf if self.compact else 1 if planes.wider_is_exact else CLEARLY_SLOWER)

    def form(self, matrix: Matrix, planes: bool = True) -> Form | None:
        """None if its rows need different forms."""
        forms = {self.form_of(stored, matrix.shape[-1], planes) for stored in matrix.types}
        return forms.pop() if len(forms) == 1 else None

    def fused(self, matrices: Sequence[Matrix]) -> Fused:
        return tuple(self.packed(side_by_side(list(alike))) for _, alike in groupby(matrices, self.form))

    def packed(self, matrix: Matrix) -> Packed:
        if (form := self.form(matrix)) is None:
            raise UnsupportedError("The experts of one layer differ in type; get another quantisation of the model.")
        dtype = self.products.dtype
        if form == DENSE:
            stored = {DTYPES.get(each, mx.float32) for each in matrix.types}
            dtype = self.products.dense_dtype(stored.pop() if len(stored) == 1 else mx.float32)
        return self.make(matrix, form, dtype)

    def exact(self, matrix: Matrix) -> Packed:
        """Dense and in float32, for a router: rounding there changes which experts run."""
        return self.make(matrix, DENSE, mx.float32)

    def vector(self, parts: Sequence[Matrix], dtype: mx.Dtype = mx.float32, rows: int | None = None) -> mx.array:
        """The parts end to end, or folded into `rows`."""
        size = sum(part.shape[0] for part in parts)
        return mx.zeros((rows, size // rows) if rows else size, dtype)

    def make(self, matrix: Matrix, form: Form, dtype: mx.Dtype) -> Packed:
        *leading, columns = matrix.shape
        codes, *scaling = (self._allocate((*leading, width), each) for width, each in form.widths(columns, dtype))
        packed = Packed(form, codes, tuple(scaling))
        self.nbytes += packed.nbytes
        return packed

    def _allocate(self, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return mx.zeros(shape, dtype)  # never evaluated


class Repacker(Planner):
    def __init__(
        self,
        products: Products,
        quantize: int | None = None,
        compact: bool = False,
        report: Callable[[int], None] = lambda nbytes: None,
    ) -> None:
        super().__init__(products, quantize, compact)
        self._report = report
        self._threads = ThreadPoolExecutor(THREADS, "repack")

    def vector(self, parts: Sequence[Matrix], dtype: mx.Dtype = mx.float32, rows: int | None = None) -> mx.array:
        values = np.concatenate([part.floats() for part in parts])
        return mx.array(values.reshape(rows, -1) if rows else values, dtype)

    def _allocate(self, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return self.products.allocate(shape, dtype)

    def make(self, matrix: Matrix, form: Form, dtype: mx.Dtype) -> Packed:
        packed = super().make(matrix, form, dtype)
        moved = {stored for stored in matrix.types if recipe(stored, form, _NUMBER_TYPES[dtype])}
        self._move([each for each in _chunks(matrix) if each[1].tensor.type in moved], packed, dtype)
        if slices := [each for each in matrix.chunks(SLICE_WEIGHTS) if each[1].tensor.type not in moved]:
            packed = self._convert(slices, packed, dtype)
        self._report(self.nbytes)
        return packed

    def _move(self, chunks: Pieces, packed: Packed, dtype: mx.Dtype) -> None:
        """Threads take chunks from one queue: with equal shares, efficiency cores would set the pace."""
        outputs, queue = _rows_of(packed), iter(chunks)

        def work() -> None:
            for row, chunk in queue:
                _fill(chunk, packed, [output[row : row + len(chunk.rows)] for output in outputs], dtype)

        helpers = [self._threads.submit(work) for _ in range(min(THREADS, len(chunks)) - 1)]
        try:
            work()
        finally:
            list(queue)
            for helper in helpers:
                helper.result()

    def _convert(self, slices: Pieces, packed: Packed, dtype: mx.Dtype) -> Packed:
        """Each slice is read exactly, and MLX rounds it to the form on the device while the next one is read."""
        outputs = _rows_of(packed)
        lift = q3_k.lift(run.read() for _, run in slices) if packed.form == NVFP4 else 1.0

        def started(run: Run) -> list[mx.array]:
            part = Matrix((len(run.rows), run.tensor.columns), ((run,),))
            form, number_type = exact_form(run.tensor.type)
            exact = Planner(self.products).make(part, form, DTYPES[number_type])
            self._move(_chunks(part), exact, DTYPES[number_type])
            if packed.form == NVFP4:
                arrays = q3_k.as_nvfp4(exact.arrays, lift)
            else:
                arrays = packed.form.encode(exact.codes if form == DENSE else form.decode(exact.arrays), dtype)
            mx.async_eval(arrays)  # type: ignore[no-untyped-call]
            return arrays

        ahead = started(slices[0][1])
        for index, (row, run) in enumerate(slices, 1):
            arrays, ahead = ahead, started(slices[index][1]) if index < len(slices) else []
            for output, array in zip(outputs, arrays, strict=True):
                output[row : row + len(run.rows)] = host_bytes(array).reshape(len(run.rows), -1)
        return replace(packed, factor=1 / lift)


def _chunks(matrix: Matrix) -> Pieces:
    """A small matrix is cut finer, so that every thread has work."""
    share = math.prod(matrix.shape) // (2 * THREADS)
    return list(matrix.chunks(min(max(share, CHUNK_WEIGHTS // 4), CHUNK_WEIGHTS)))


def _rows_of(packed: Packed) -> list[Array]:
    mx.eval(packed.arrays)
    return [host_bytes(array).reshape(-1, array.shape[-1] * array.itemsize) for array in packed.arrays]


def _fill(chunk: Run, packed: Packed, outputs: list[Array], dtype: mx.Dtype) -> None:
    make = recipe(chunk.tensor.type, packed.form, _NUMBER_TYPES[dtype])
    assert make
    with np.errstate(all="ignore"):
        for output, parts in zip(outputs, make(chunk.read()), strict=True):
            place(output, parts)
    if not packed.form.is_finite(outputs, dtype):  # in a pass, a router or a clamp could hide it
        raise chunk.tensor.not_finite()
