"""Reading GGUF headers. Every count, length and offset is checked against the file before it is used."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mlx_run.errors import ModelFileError, UnsupportedError
from mlx_run.quant.files.names import part_names
from mlx_run.quant.files.not_models import refuse_impostor
from mlx_run.quant.files.stored_types import ggml_stored_type
from mlx_run.quant.files.tensors import OpenFile, StoredTensor, check_extents

MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_ARRAY_LENGTH = 1 << 21
MAX_DIMENSION = 1 << 31

_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_length_at = struct.Struct("<Q").unpack_from

Header = tuple[dict[str, Any], dict[str, StoredTensor]]


class StringArray(Sequence[str]):
    """Decoded at first use, since most readers of a header need no vocabulary. Bad UTF-8 is surrogate-escaped."""

    def __init__(self, data: bytes, length: int) -> None:
        self._data, self._length = data, length

    @cached_property
    def _strings(self) -> list[str]:
        data, strings, end = self._data, [], 0
        for _ in range(self._length):
            start = end + 8
            end = start + _length_at(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "surrogateescape"))
        return strings

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._strings[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._strings)


class _Cursor:
    def __init__(self, data: mmap.mmap, file: OpenFile) -> None:
        self.data, self.file, self.path, self.position = data, file, file.path, 0

    def damaged(self, what: str) -> ModelFileError:
        return ModelFileError(f"{self.path.name} is damaged: {what}. Download it again.")

    def past_end(self) -> ModelFileError:
        if self.file.size > len(self.data):
            return self.damaged(f"its header runs past the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return ModelFileError(
            f"{self.path.name} is cut short or damaged: it ends inside its header. Download it again."
        )

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise self.past_end()
        return self.data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode("utf-8", "replace")

    def strings(self, length: int) -> StringArray:
        data, end = self.data, self.position
        try:
            for _ in range(length):
                end += 8 + _length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self.past_end() from None
        return StringArray(self.take(end - self.position), length)

    def value(self) -> Any:
        type_id = self.number("I")
        if type_id == _STRING:
            return self.string()
        if type_id != _ARRAY:
            return self.number(self.number_code(type_id))
        type_id, length = self.number("I"), self.count("items in an array", MAX_ARRAY_LENGTH)
        if type_id == _STRING:
            return self.strings(length)
        dtype = np.dtype("<" + self.number_code(type_id))
        return np.frombuffer(self.take(length * dtype.itemsize), dtype)

    def number_code(self, type_id: int) -> str:
        if type_id not in _NUMBERS:
            raise self.damaged(f"its header holds a value of unknown type {type_id}")
        return _NUMBERS[type_id]


def read_gguf(path: Path) -> Header:
    """The metadata and tensors of a file or, given any part of a split file, of all parts."""
    metadata, tensors = _read_part(path)
    count = metadata.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return metadata, tensors
    if len(names := part_names(path.name)) != count:
        raise ModelFileError(
            f"{path.name} is one of {count} parts; give them all their names, which end like -00001-of-{count:05}.gguf."
        )
    tensors = {}
    for number, part in enumerate(map(path.with_name, names), 1):
        if not part.is_file():
            raise ModelFileError(f"Part {number} of {count} is missing: put {part.name} beside {path.name}.")
        part_metadata, part_tensors = _read_part(part)
        stated_index = part_metadata.get("split.no")
        if not isinstance(stated_index, int) or stated_index != number - 1 or tensors.keys() & part_tensors.keys():
            raise ModelFileError(f"{part.name} is not part {number} of this model; download it again.")
        if number == 1:
            metadata = part_metadata
        tensors |= part_tensors
    return metadata, tensors


def _read_part(path: Path) -> Header:
    file = OpenFile(path)
    if file.head(4) != b"GGUF":
        refuse_impostor(path)
        raise ModelFileError(f"{path.name} is not a GGUF file; name a GGUF file or a model's folder.")
    with mmap.mmap(file.descriptor, min(file.size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
        return _read_header(_Cursor(data, file))


def _read_header(cursor: _Cursor) -> Header:
    cursor.take(4)
    _check_version(cursor.number("I"), cursor.path)
    tensor_count, key_count = cursor.count("tensors", MAX_TENSORS), cursor.count("metadata keys", MAX_KEYS)
    metadata = {cursor.string(): cursor.value() for _ in range(key_count)}
    entries = [_read_tensor_entry(cursor) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0:
        raise cursor.damaged("its alignment is not a positive whole number")
    data_start = cursor.position + -cursor.position % alignment
    tensors: dict[str, StoredTensor] = {}
    for name, shape, type_id, offset in entries:
        if (stored := ggml_stored_type(type_id)) is None:
            raise UnsupportedError(
                f"{cursor.path.name} stores {name!r} in unknown type {type_id}; get another, such as Q4_K_M."
            )
        tensor = StoredTensor(stored, shape, name, cursor.file, data_start + offset)
        if name in tensors:
            raise cursor.damaged(f"it lists tensor {name!r} twice")
        if tensor.columns % stored.block:
            raise cursor.damaged(f"the rows of {name!r} are not whole {stored} blocks")
        tensors[name] = tensor
    check_extents(tensors, cursor.file)
    return metadata, tensors


def _check_version(version: int, path: Path) -> None:
    if version and not version & 0xFFFF:
        raise UnsupportedError(f"{path.name} is a big-endian GGUF file; get the usual little-endian one.")
    if version not in (2, 3):
        raise UnsupportedError(f"{path.name} is GGUF version {version}; get a file of version 2 or 3.")


def _read_tensor_entry(cursor: _Cursor) -> tuple[str, tuple[int, ...], int, int]:
    name = cursor.take(cursor.count("bytes in a tensor's name", 1024)).decode("utf-8", "replace")
    axes = cursor.count("axes in a tensor", 4, "I")
    shape = [cursor.count("elements along an axis", MAX_DIMENSION) for _ in range(axes)]
    return name, tuple(reversed(shape)), cursor.number("I"), cursor.number("Q")
