"""Tensors as they lie in files, read a few rows at a time."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlx_run.errors import ModelFileError, NumericalError
from mlx_run.quant.files.decoders import widen
from mlx_run.quant.files.stored_types import StoredType

Bytes = NDArray[np.uint8]

_E4M3 = np.array([(code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)] + [np.nan])
_E4M3 = np.concatenate([_E4M3, -_E4M3]).astype(np.float32)


class OpenFile:
    """Its header and its tensors are read through one descriptor, so another file may take its name meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.size, _ = self._opened = self._stamp()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def head(self, size: int, offset: int = 0) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def read(self, offset: int, size: int) -> Bytes:
        # Read, not mapped: mapped pages would count as the process's memory beside the repacked weights.
        data, done = np.empty(size, np.uint8), 0
        try:
            while done < size and (count := os.preadv(self.descriptor, [data[done:][: 1 << 30].data], offset + done)):
                done += count
        except OSError as error:
            raise ModelFileError(f"Cannot read {self.path}: {error.strerror}.") from None
        if done < size or self._stamp() != self._opened:
            raise ModelFileError(f"{self.path.name} changed while it was being read; try again.")
        return data


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    type: StoredType
    shape: tuple[int, ...]

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return self.columns // self.type.block * self.type.size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def not_finite(self) -> NumericalError:
        return NumericalError(f"The model is damaged: {self} holds numbers that are not finite. Download it again.")

    def __str__(self) -> str:
        return "a tensor"

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Bytes [rows, row_bytes], counting rows over all leading axes."""


@dataclass(frozen=True, eq=False)
class StoredTensor(Tensor):
    name: str
    file: OpenFile
    offset: int

    def __str__(self) -> str:
        return f"{self.name!r} in {self.file.path.name}"

    def read(self, start: int, stop: int) -> Bytes:
        data = self.file.read(self.offset + start * self.row_bytes, (stop - start) * self.row_bytes)
        return data.reshape(stop - start, self.row_bytes)


@dataclass(frozen=True, eq=False)
class MlxQuantisedTensor(Tensor):
    """Codes, scales and perhaps biases, which are stored apart, read side by side."""

    parts: tuple[Tensor, ...]

    def read(self, start: int, stop: int) -> Bytes:
        return np.concatenate([part.read(start, stop) for part in self.parts], axis=1)

    def __str__(self) -> str:
        return str(self.parts[0])


@dataclass(frozen=True, eq=False)
class Fp8Tensor(Tensor):
    """e4m3 numbers, times one float for each matrix or for each tile of it."""

    codes: Tensor
    scales: Tensor
    tile: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def __str__(self) -> str:
        return str(self.codes)

    def read(self, start: int, stop: int) -> Bytes:
        (height, width), rows = self.tile, self.shape[-2]
        down, across = -(-rows // height), -(-self.columns // width)
        scales = widen(self.scales.read(0, math.prod(self.scales.shape[:-1])), self.scales.type).reshape(-1, across)
        matrix, row = np.divmod(np.arange(start, stop), rows)
        by_row = scales[(matrix * down + row // height) % len(scales)]
        values = _E4M3.take(self.codes.read(start, stop)) * by_row.repeat(width, axis=1)[:, : self.columns]
        return values.view(np.uint8)  # type: ignore[no-any-return]


def check_extents(tensors: dict[str, StoredTensor], file: OpenFile) -> None:
    """Every tensor must lie inside the file and apart from the others, so that the file's size bounds memory."""
    end, path, file_size = 0, file.path, file.size
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset < end:
            raise ModelFileError(f"{path.name} is damaged: tensor {name!r} overlaps another. Download it again.")
        end = tensor.offset + tensor.nbytes
    if end > file_size:
        raise ModelFileError(
            f"{path.name} is cut short: its tensors need {end:,} bytes and it has {file_size:,}. Download it again."
        )
