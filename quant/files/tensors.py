"""Tensors as they lie in files, read a few rows at a time."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlx_run.errors import ModelFileError
from mlx_run.quant.files.stored_types import StoredType

Bytes = NDArray[np.uint8]


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    type: StoredType
    shape: tuple[int, ...]

    @property
    def kind(self) -> StoredType:
        return self.type

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return self.columns // self.type.block * self.type.size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Bytes [rows, row_bytes], counting rows over all leading axes."""


@dataclass(frozen=True, eq=False)
class StoredTensor(Tensor):
    path: Path
    offset: int

    def read(self, start: int, stop: int) -> Bytes:
        # Read, not mapped: mapped pages would count as the process's memory beside the repacked weights.
        rows = np.empty((stop - start, self.row_bytes), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * self.row_bytes)
            if file.readinto(rows.data) != rows.size:
                raise ModelFileError(f"{self.path.name} got shorter while it was being read; try again.")
        return rows


@dataclass(frozen=True, eq=False)
class MlxQuantisedTensor(Tensor):
    """Codes, scales and perhaps biases, which MLX stores apart, read as blocks like any other quantised type."""

    parts: tuple[Tensor, ...]

    def read(self, start: int, stop: int) -> Bytes:
        rows, groups = stop - start, self.columns // self.type.block
        parts = [part.read(start, stop).reshape(rows, groups, -1) for part in self.parts]
        return np.concatenate(parts, axis=-1).reshape(rows, -1)


def check_extents(tensors: dict[str, StoredTensor], path: Path, file_size: int) -> None:
    """Every tensor must lie inside the file and apart from the others, so that the file's size bounds memory."""
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset < end:
            raise ModelFileError(f"{path.name} is damaged: tensor {name!r} overlaps another. Download it again.")
        end = tensor.offset + tensor.nbytes
    if end > file_size:
        raise ModelFileError(
            f"{path.name} is cut short: its tensors need {end:,} bytes and it has {file_size:,}. Download it again."
        )
