"""A model's parameters as the arrays of an MLX folder."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from mlx_run.archs.load.binder import Layout
from mlx_run.archs.load.blueprint import Blueprint
from mlx_run.quant.files.checkpoint import Checkpoint
from mlx_run.quant.files.matrices import Matrix
from mlx_run.quant.files.stored_types import StoredType
from mlx_run.quant.forms import DENSE, NVFP4, Affine, Form
from mlx_run.quant.repack.filling import SLICE_WEIGHTS, Planner, Repacker

# mlx-lm has no place for the factor that goes with Q3_K's codes. Five bits cost 4% in perplexity.
WIDER_THAN_Q3_K = Affine(6, 64)

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@dataclass(frozen=True)
class Parameter:
    matrix: Matrix
    form: Form
    dtype: mx.Dtype
    layout: Layout
    outline: dict[str, mx.array]
    """Its arrays by name, with their shapes and types but no memory."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.outline.values())


def stored_dtype(checkpoint: Checkpoint) -> str:
    """The type of most weights, or of their scales."""
    counts: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        name = (tensor.type.scale_type or tensor.type).name
        counts[{"F32": "float32", "BF16": "bfloat16"}.get(name, "float16")] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default="float16")


class Parameters:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._repacker = blueprint, Repacker(blueprint.ops, blueprint.quantize)
        bound = blueprint.ledger.bound | (blueprint.draft_head.bound if blueprint.draft_head else {})
        if blueprint.config.saved_untied:
            bound.setdefault(HEAD, bound[EMBEDDING])
        self.is_tied, prefix = HEAD not in bound, blueprint.config.saved_prefix
        self.by_name = {prefix + name: self._parameter(prefix + name, matrix) for name, matrix in bound.items()}
        self.nbytes = sum(parameter.nbytes for parameter in self.by_name.values())

    @property
    def widening(self) -> str | None:
        """A line for the user, if some codes could not be kept."""
        forms = [each.form for each in self.by_name.values() if any(map(_has_factor, each.matrix.types))]
        if not forms or self._blueprint.quantize in range(WIDER_THAN_Q3_K.bits):
            return None
        return (
            f"mlx-lm cannot express Q3_K's factor for each tensor, so those {len(forms)} tensors were written in the "
            f"next wider form, {WIDER_THAN_Q3_K}. In mlx-run the GGUF file itself needs less memory."
        )

    def slices(self, parameter: Parameter) -> Iterator[list[mx.array]]:
        """Consecutive rows of each of its arrays."""
        for _, run in parameter.matrix.chunks(SLICE_WEIGHTS):
            rows = Matrix((len(run.rows), parameter.matrix.shape[-1]), ((run,),))
            arrays = self._repacker.make(rows, parameter.form, parameter.dtype).arrays
            if (order := parameter.layout.column_blocks) is not None:  # whole groups move, so no weight changes
                blocks = (each.reshape(len(each), len(order), -1) for each in arrays)
                arrays = [mx.contiguous(each[:, mx.array(np.asarray(order))]) for each in blocks]
            yield arrays

    def _parameter(self, name: str, matrix: Matrix) -> Parameter:
        ops, layout = self._blueprint.ops, self._blueprint.ledger.layouts.get(matrix, Layout())
        form, dtype = self._form(matrix, layout), mx.float32 if layout.float32 else ops.dtype
        arrays, module = Planner(ops).make(matrix, form, dtype).arrays, name.removesuffix(".weight")
        arrays = [arrays[0].reshape(layout.shape)] if layout.shape else arrays
        outline = dict(zip((name, f"{module}.scales", f"{module}.biases"), arrays, strict=False))
        return Parameter(matrix, form, dtype, layout, outline)

    def _form(self, matrix: Matrix, layout: Layout) -> Form:
        if len(matrix.shape) == 1 or layout.shape:
            return DENSE
        if layout.unquantised:
            (stored,) = matrix.types
            return stored.form if stored.scale_type and stored.form else DENSE
        form = self._repacker.form(matrix, planes=False)
        assert form, "the blueprint refuses a stack of mixed forms"
        if form == NVFP4 and any(map(_has_factor, matrix.types)):
            return replace(WIDER_THAN_Q3_K, bits=min(WIDER_THAN_Q3_K.bits, self._blueprint.quantize or 8))
        if layout.column_blocks is not None and form != DENSE:
            return DENSE if matrix.shape[-1] // len(layout.column_blocks) % form.group else form
        return form


def _has_factor(stored: StoredType) -> bool:
    return stored.form == NVFP4 and not stored.scale_type
