"""The ways in which a matrix is held. A form knows its arrays, its size, its products in MLX and its export."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from numpy.typing import NDArray

Arrays = Sequence[mx.array]
"""Of a matrix [outputs, inputs] or a stack of them: each has the same leading axes, and the codes come first."""

_INFINITY = {mx.float16: 0x7C00, mx.bfloat16: 0x7F80, mx.float32: 0x7F800000}


class Form(ABC):
    bits: int
    """Of a code; 0 if there are plain numbers instead."""
    group: int
    """Consecutive weights of a row that share a scale."""

    @abstractmethod
    def widths(self, columns: int, dtype: mx.Dtype) -> list[tuple[int, mx.Dtype]]:
        """The last axis and the type of each array. `dtype` is the model's."""

    @abstractmethod
    def decode(self, arrays: Arrays) -> mx.array:
        """The weights, in float32."""

    def encode(self, weights: mx.array, dtype: mx.Dtype) -> list[mx.array]:
        """The arrays that come nearest to weights [rows, columns]."""
        raise NotImplementedError(f"nothing is quantised to {self}")

    def columns(self, codes: mx.array) -> int:
        return codes.shape[-1] * 32 // self.bits

    def row_bytes(self, columns: int, dtype: mx.Dtype) -> int:
        return sum(width * each.size for width, each in self.widths(columns, dtype))

    def is_finite(self, data: Sequence[NDArray[Any]], dtype: mx.Dtype) -> bool:
        """Of the bytes of each array. Floats are compared as integers, the positive ones and then the negative."""
        return all(
            array.view(f"i{each.size}").max() < _INFINITY[each]
            and array.view(f"u{each.size}").max() < _INFINITY[each] | 1 << 8 * each.size - 1
            for array, (_, each) in zip(data, self.widths(0, dtype), strict=True)
            if each in _INFINITY
        )

    def multiply(self, x: mx.array, arrays: Arrays, transpose: bool = True) -> mx.array:
        """MLX's broadcasting product of `x` with the matrix's transpose, or with the matrix as it lies."""
        weights = self.decode(arrays)
        return (x @ (weights.swapaxes(-1, -2) if transpose else weights)).astype(x.dtype)

    def gather(self, x: mx.array, arrays: Arrays, rows: mx.array | None, experts: mx.array) -> mx.array:
        """Row `rows[i]` of x [n, 1, inputs] times matrix `experts[i]`. Without `rows`: row i, and sorted experts."""
        if experts.size < arrays[0].shape[0]:
            return self.multiply(x if rows is None else x[rows], [array[experts] for array in arrays])
        return DENSE.gather(x.astype(mx.float32), [self.decode(arrays)], rows, experts).astype(x.dtype)

    @property
    def exported(self) -> dict[str, Any] | None:
        """What an MLX folder's config.json says of a module in this form, if it is one of MLX's quantised forms."""
        return None


@dataclass(frozen=True)
class Dense(Form):
    bits = group = 0

    def __str__(self) -> str:
        return "dense"

    def widths(self, columns: int, dtype: mx.Dtype) -> list[tuple[int, mx.Dtype]]:
        return [(columns, dtype)]

    def decode(self, arrays: Arrays) -> mx.array:
        return arrays[0].astype(mx.float32)

    def encode(self, weights: mx.array, dtype: mx.Dtype) -> list[mx.array]:
        return [weights.astype(dtype)]

    def columns(self, codes: mx.array) -> int:
        return codes.shape[-1]

    def multiply(self, x: mx.array, arrays: Arrays, transpose: bool = True) -> mx.array:
        return x @ (arrays[0].swapaxes(-1, -2) if transpose else arrays[0])

    def gather(self, x: mx.array, arrays: Arrays, rows: mx.array | None, experts: mx.array) -> mx.array:
        dtype = x.dtype if mx.default_device() == mx.gpu else mx.float32  # MLX's CPU gathers nothing narrower
        matrices = arrays[0].astype(dtype).swapaxes(-1, -2)
        return mx.gather_mm(x.astype(dtype), matrices, rows, experts, sorted_indices=rows is None).astype(x.dtype)


@dataclass(frozen=True)
class MlxForm(Form):
    """Laid out as `mx.quantize` would, and multiplied by MLX's own kernels."""

    bits: int
    group: int
    mode: str

    def __str__(self) -> str:
        return self.mode

    def encode(self, weights: mx.array, dtype: mx.Dtype) -> list[mx.array]:
        arrays = mx.quantize(weights.astype(mx.float32), self.group, self.bits, self.mode)
        return [a.astype(each) for a, (_, each) in zip(arrays, self.widths(weights.shape[-1], dtype), strict=True)]

    def decode(self, arrays: Arrays) -> mx.array:
        return mx.dequantize(*self._three(arrays), self.group, self.bits, self.mode, dtype=mx.float32)

    def multiply(self, x: mx.array, arrays: Arrays, transpose: bool = True) -> mx.array:
        return mx.quantized_matmul(x, *self._three(arrays), transpose, self.group, self.bits, self.mode)

    def gather(self, x: mx.array, arrays: Arrays, rows: mx.array | None, experts: mx.array) -> mx.array:
        return mx.gather_qmm(
            x, *self._three(arrays), rows, experts, True, self.group, self.bits, self.mode, sorted_indices=rows is None
        )

    @property
    def exported(self) -> dict[str, Any]:
        return {"group_size": self.group, "bits": self.bits, "mode": self.mode}

    @staticmethod
    def _three(arrays: Arrays) -> tuple[mx.array, mx.array, mx.array | None]:
        return arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None


@dataclass(frozen=True)
class Affine(MlxForm):
    """weight = code * scale + bias"""

    mode: str = "affine"

    def __str__(self) -> str:
        return f"{self.bits}-bit group {self.group}"

    def widths(self, columns: int, dtype: mx.Dtype) -> list[tuple[int, mx.Dtype]]:
        return [(columns * self.bits // 32, mx.uint32), *[(columns // self.group, dtype)] * 2]

    def decode(self, arrays: Arrays) -> mx.array:
        return super().decode([arrays[0], *(array.astype(mx.float32) for array in arrays[1:])])


@dataclass(frozen=True)
class Floating(MlxForm):
    """A code is a small float, e2m1 or e4m3, and so is a scale: e4m3 for groups of 16, else a power of two."""

    def widths(self, columns: int, dtype: mx.Dtype) -> list[tuple[int, mx.Dtype]]:
        return [(columns * self.bits // 32, mx.uint32), (columns // self.group, mx.uint8)]

    def is_finite(self, data: Sequence[NDArray[Any]], dtype: mx.Dtype) -> bool:
        """NaN is all ones, with either sign in e4m3. e2m1 has none."""
        codes, scales = data
        return bool((scales | 128 * (self.group == 16)).max() < 255 and (self.bits == 4 or (codes | 128).max() < 255))


DENSE = Dense()
NVFP4, MXFP4, MXFP8 = Floating(4, 16, "nvfp4"), Floating(4, 32, "mxfp4"), Floating(8, 32, "mxfp8")
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
MLX_FORMS = (NVFP4, MXFP4, MXFP8, *(Affine(bits, group) for bits in AFFINE_BITS for group in AFFINE_GROUPS))
