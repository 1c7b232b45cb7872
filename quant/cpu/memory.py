"""MLX arrays for kernels to write to, made without MLX's slow CPU operations."""

import ctypes
import io
import math
import mmap
import threading
import time
import weakref
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.quant.buffers import python_in_stream
from mlx_run.quant.jit.vectors import CACHE_LINE, ceil_div
from mlx_run.quant.packed import host_bytes

# An array that fits in these is made sooner by copying them.
_ZEROS = mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE)

_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class _HeaderOnly(io.BytesIO):
    """A .npy file whose data is whatever the reader's memory already holds."""

    def readinto(self, buffer: Any) -> int:
        super().readinto(buffer)
        return len(buffer)


def _uninitialised(shape: tuple[int, ...], dtype: type = np.float32) -> mx.array:
    """Every other way to make an MLX array writes to all of it, on one thread."""
    file = _HeaderOnly()
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    file.seek(0)
    with python_in_stream:
        array, held = mx.load(file, format="npy"), weakref.ref(file)
        del file
        # One of MLX's threads lets go of the file, for which it takes the GIL. Once Python is exiting, that aborts.
        while held() is not None:
            time.sleep(0)
    return cast(mx.array, array)


@lru_cache(maxsize=256)
def _template(shape: tuple[int, ...], dtype: type) -> Any:
    fits = math.prod(shape) * np.dtype(dtype).itemsize <= len(_ZEROS)
    return np.ndarray(shape, dtype, _ZEROS).data if fits else None


def output(*shape: int, dtype: type = np.float32) -> mx.array:
    """An array that a kernel is about to fill."""
    template = _template(shape, dtype)
    return _uninitialised(shape, dtype) if template is None else mx.array(template)


class Scratch(threading.local):
    """Memory for values between kernels, kept from call to call: fresh pages would slow every prompt."""

    def __init__(self) -> None:
        self._kept: dict[str, NDArray[np.float32]] = {}

    def take(self, purpose: str, rows: int, columns: int) -> NDArray[np.float32]:
        """Valid until this thread asks again for the same purpose."""
        kept = self._kept.get(purpose)
        if kept is None or kept.size < rows * columns:
            kept = self._kept[purpose] = np.frombuffer(mmap.mmap(-1, 4 * rows * columns, mmap.MAP_PRIVATE), np.float32)
        return np.ndarray((rows, columns), np.float32, kept)


class Arena:
    """Zeros that take up memory only once they are written to, and until the last array taken from them goes.

    Huge pages are not asked for: they read no faster, and a virtual machine can take seconds to supply them.
    """

    def __init__(self, nbytes: int) -> None:
        self._lines = _uninitialised((ceil_div(nbytes + 2 * mmap.PAGESIZE, CACHE_LINE), CACHE_LINE // 4))
        memory = host_bytes(self._lines)
        self._next = -memory.ctypes.data % mmap.PAGESIZE
        self._end = self._next + nbytes
        if _madvise(memory.ctypes.data + self._next, nbytes, mmap.MADV_DONTNEED):  # refused for locked memory
            memory[:] = 0

    @property
    def room(self) -> int:
        return self._end - self._next

    def take(self, shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
        """Starts at a cache line."""
        start, count = self._next, math.prod(shape)
        self._next += ceil_div(count * dtype.size, CACHE_LINE) * CACHE_LINE
        return mx.as_strided(self._lines.view(dtype), shape, offset=start // dtype.size)
