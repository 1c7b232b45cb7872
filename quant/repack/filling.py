"""Filling packed weights from files, in cache-sized chunks on all cores."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby, starmap
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlx_run.errors import UnsupportedError
from mlx_run.quant.files.decoders import q3_k_units
from mlx_run.quant.files.matrices import Matrix, Run, side_by_side
from mlx_run.quant.files.stored_types import BF16, F16, F32, StoredType
from mlx_run.quant.forms import DENSE, NVFP4, Affine, Form
from mlx_run.quant.packed import Fused, Packed, host_bytes
from mlx_run.quant.products import Products
from mlx_run.quant.repack.recipes import Repacking, q3_k_lift

CHUNK_WEIGHTS = 1 << 19
THREADS = os.cpu_count() or 1

Result = TypeVar("Result")

_DTYPES = {F32: mx.float32, F16: mx.float16, BF16: mx.bfloat16}


class Planner:
    """Decides each matrix's form. Its arrays have the right shapes but no memory; `Repacker` makes real ones."""

    def __init__(self, products: Products, quantize: int | None = None) -> None:
        self.products, self.quantize = products, quantize
        self.nbytes = 0
        """Of all the matrices so far."""

    def form_of(self, stored: StoredType, columns: int) -> Form:
        form = stored.form
        if form is None:
            raise UnsupportedError(f"Weights of type {stored.name!r} are not supported; get another form of the model.")
        if self.quantize and (form == DENSE or self.quantize < form.bits):
            form = Affine(self.quantize, 64)
        if isinstance(form, Affine) and columns % form.group:
            return DENSE if columns % 32 else replace(form, group=32)
        return form

    def form(self, matrix: Matrix) -> Form | None:
        """None if its rows need different forms."""
        forms = {self.form_of(stored, matrix.shape[-1]) for stored in matrix.types}
        return forms.pop() if len(forms) == 1 else None

    def fused(self, matrices: Sequence[Matrix]) -> Fused:
        return tuple(self.packed(side_by_side(list(alike))) for _, alike in groupby(matrices, self.form))

    def packed(self, matrix: Matrix) -> Packed:
        if (form := self.form(matrix)) is None:
            raise UnsupportedError("The experts of one layer differ in type; get another quantisation of the model.")
        dtype = self.products.dtype
        if form == DENSE:
            stored = {_DTYPES.get(stored, mx.float32) for stored in matrix.types}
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
        self, products: Products, quantize: int | None = None, report: Callable[[int], None] = lambda nbytes: None
    ) -> None:
        super().__init__(products, quantize)
        self._report = report
        self._threads = ThreadPoolExecutor(THREADS, "repack")

    def vector(self, parts: Sequence[Matrix], dtype: mx.Dtype = mx.float32, rows: int | None = None) -> mx.array:
        values = np.concatenate([part.floats() for part in parts])
        return mx.array(values.reshape(rows, -1) if rows else values, dtype)

    def _allocate(self, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
        return self.products.allocate(shape, dtype)

    def make(self, matrix: Matrix, form: Form, dtype: mx.Dtype) -> Packed:
        packed, columns = super().make(matrix, form, dtype), matrix.shape[-1]
        mx.eval(packed.arrays)
        outputs = [host_bytes(array).reshape(math.prod(matrix.shape[:-1]), -1) for array in packed.arrays]
        chunks = list(matrix.chunks(CHUNK_WEIGHTS))
        lift = self._lift(chunks) if form == NVFP4 else 1.0
        number_type = next(stored for stored, its_dtype in _DTYPES.items() if its_dtype == dtype)

        def fill(row: int, chunk: Run) -> None:
            stored = chunk.tensor.type
            recipe = Repacking(stored, form, number_type, lift)
            blocks = chunk.read().reshape(-1, recipe.unit(columns) // stored.block * stored.size)
            with np.errstate(all="ignore"):  # a damaged scale shows later, as logits that are not finite
                self.products.repack(recipe, blocks, [out[row : row + len(chunk.rows)].ravel() for out in outputs])

        self._map(fill, chunks)
        self._report(self.nbytes)
        return replace(packed, factor=1 / lift)

    def _map(self, work: Callable[[int, Run], Result], chunks: list[tuple[int, Run]]) -> list[Result]:
        """Each thread takes one stretch of the chunks: a future for each would cost too much."""
        size = math.ceil(len(chunks) / THREADS)
        stretches = [chunks[start : start + size] for start in range(0, len(chunks), size)]
        spread = self._threads.map if len(stretches) > 1 else map
        return [result for results in spread(lambda each: list(starmap(work, each)), stretches) for result in results]

    def _lift(self, chunks: list[tuple[int, Run]]) -> float:
        if any(chunk.tensor.type.scale_type for _, chunk in chunks):
            return 1.0

        def units(_: int, chunk: Run) -> tuple[float, float]:
            sizes = np.abs(q3_k_units(chunk.read().reshape(-1, chunk.tensor.type.size)))
            used = sizes[sizes != 0]
            return (float(used.max()), float(np.sort(used)[used.size // 2])) if used.size else (0.0, np.inf)

        largest, typical = zip(*self._map(units, chunks), strict=True)
        return q3_k_lift(max(largest), sorted(typical)[len(typical) // 10])
