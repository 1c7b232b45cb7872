"""Moving bits about in NumPy, which is fast only along long axes: so on whole words, and on runs of bytes as items."""

from collections.abc import Sequence

import numpy as np

from mlx_run.quant.files.decoders import Array
from mlx_run.quant.files.stored_types import BF16, F32, StoredType


def items(data: Array) -> Array:
    """Each row of bytes as one item."""
    return data.view(f"V{data.shape[1] * data.itemsize}")[:, 0]


def column(blocks: Array, start: int, size: int, dtype: type = np.uint8) -> Array:
    """A contiguous copy of some bytes of each block, as [blocks, n]."""
    return items(blocks[:, start : start + size]).copy().view(dtype).reshape(len(blocks), -1)


def place(output: Array, parts: Sequence[Array]) -> Array:
    """Write parts [blocks, n] side by side to contiguous bytes."""
    output, start = output.reshape(len(parts[0]), -1), 0
    for part in map(items, parts):
        items(output[:, start : start + part.itemsize])[:] = part
        start += part.itemsize
    return output


def join(*parts: Array) -> Array:
    """Bytes [blocks, n]."""
    return place(np.empty(sum(part.nbytes for part in parts), np.uint8), parts)


def _each_byte(byte: int, size: int) -> int:
    return int.from_bytes(bytes([byte]) * size)


def fields(data: Array, bits: int, run: int, shift: int = 0) -> Array:
    """A byte for each field of a plane (see `Plane`), moved up by `shift`."""
    words = np.ascontiguousarray(data).view(f"u{min(run, 8)}").ravel()
    mask = _each_byte((2**bits - 1) << shift, words.itemsize)
    moved = (words >> at - shift if at >= shift else words << shift - at for at in range(0, 8, bits))
    return join(*((each & mask).view(np.uint8).reshape(-1, run) for each in moved)).reshape(len(data), -1)


def plane(codes: Array, bits: int, run: int, shift: int = 0) -> Array:
    """The inverse of `fields`, for runs of whole 64-bit words."""
    runs, mask = codes.view(np.uint8).reshape(-1, run * 8 // bits), _each_byte(2**bits - 1, 8)
    words = np.zeros((len(runs), run // 8), np.uint64)
    for field in range(8 // bits):
        words |= (column(runs, field * run, run, np.uint64) >> shift & mask) << field * bits
    return words.reshape(len(codes), -1)


def stream(codes: Array, bits: int) -> Array:
    """uint8 codes as MLX packs them, a little-endian stream of bits, in rows of any length."""
    words, filled = codes.ravel(), bits
    # Join neighbours, doubling the word, until a word's codes fill whole bytes.
    while filled % 8:
        half = words.itemsize * 8
        pairs = words.view(f"u{half // 4}")
        if 2 * filled == half:
            return np.asarray(pairs | pairs >> filled).astype(np.uint8).reshape(1, -1)
        words, filled = (pairs & 2**half - 1) | (pairs >> half << filled), 2 * filled
    return words.view(np.uint8).reshape(-1, words.itemsize)[:, : filled // 8]


def narrow(numbers: Array, stored: StoredType) -> Array:
    """float32 numbers as F32, F16 or BF16 ones, rounded to even."""
    if stored == BF16:
        bits = numbers.view(np.uint32)
        return np.where(np.isnan(numbers), 0x7FC0, (bits + (bits >> 16 & 1) + 0x7FFF) >> 16).astype(np.uint16)
    return numbers.astype(np.float32 if stored == F32 else np.float16, copy=False)
