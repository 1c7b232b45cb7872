"""Calling machine code from Python.

A token takes hundreds of calls, and with ctypes each array's address alone costs more than a small kernel. So kernels
are built-in functions, which one native function serves by way of CPython's stable C API.
"""

import ctypes
import os
import struct
import threading
from collections.abc import Callable
from functools import cache, partial

from mlx_run.quant.jit import compiler, pool
from mlx_run.quant.jit.control import Variable, function, give, loop, stack, when
from mlx_run.quant.jit.target import host
from mlx_run.quant.jit.values import ADDRESS, F64, I8, I32, I64, U8, Pointer, Value, call

Launch = Callable[..., None]
"""Takes the number of tasks, then the kernel's arguments. It releases the GIL."""

INTEGER, REAL, ANY_ARRAY = -2, -1, 1
"""The kinds of argument. A larger number stands for an array whose elements have that many bytes.

An array is None or has a buffer. A strided one is copied, so it cannot be an output.
"""

_MAX_ARGUMENTS = 24
_BUFFER_WORDS, _OWNER, _ITEM_SIZE = 10, 1, 3  # of a Py_buffer, whose first word is the address
_METH_FASTCALL, _PYBUF_STRIDES, _PYBUF_READ = 0x80, 0x18, 0x100
_HEADER = struct.Struct("4q")  # kernel, pool, None, number of arguments; their kinds follow
_starting = threading.Lock()


def builtin(kernel: int, kinds: list[int]) -> Launch:
    """`kernel` is the address of a function of (its arguments as 64-bit words, a task's number)."""
    assert len(kinds) < _MAX_ARGUMENTS
    header = _HEADER.pack(kernel, ctypes.addressof(pool.state), id(None), 1 + len(kinds))
    description = header + struct.pack(f"{1 + len(kinds)}b", INTEGER, *kinds)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    with _starting:
        launch: Launch = signature(("PyCFunction_NewEx", ctypes.pythonapi))(_method(), description, None)
    return launch


@cache
def _method() -> ctypes.Array[ctypes.c_void_p]:
    """A PyMethodDef. The first kernel also starts the pool."""
    launch, worker = compiler.load(write_runtime, host(), write_runtime, "", "launch", "worker")
    pool.start(worker)
    os.register_at_fork(after_in_child=partial(pool.start, worker))
    method = (ctypes.c_void_p * 5)(None, launch, _METH_FASTCALL, None, int.from_bytes(b"kernel", "little"))
    method[0] = ctypes.addressof(method) + 4 * 8
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))
    return method


def _borrow(array: Value, buffer: Pointer) -> None:
    """Fill a Py_buffer with the contiguous contents of an array, or set an exception."""

    def request(owner: Value) -> Value:
        return call("PyObject_GetBuffer", I32, owner, buffer, I32(_PYBUF_STRIDES)).equals(0)

    with when(request(array)), when(call("PyBuffer_IsContiguous", I32, buffer, I32(ord("C"))).equals(0)):
        call("PyBuffer_Release", None, buffer)
        copy = call("PyMemoryView_GetContiguous", ADDRESS, array, I32(_PYBUF_READ), I32(ord("C")))
        with when(Pointer(U8, copy.name).exists()):
            request(copy)
            call("Py_DecRef", None, copy)


def _succeeded() -> Value:
    return ~Pointer(U8, call("PyErr_Occurred", ADDRESS).name).exists()


def write_runtime() -> None:
    pool.write_worker()
    with function("launch", ADDRESS, ADDRESS, ADDRESS, I64) as (description, objects, given):
        header = Pointer(ADDRESS, call("PyBytes_AsString", ADDRESS, description).name)
        kernel, state, none, count = header[0], header[1], header[2], header.view(I64)[3]
        kinds = header.view(I8) + _HEADER.size
        with when(~given.equals(count)):
            call("PyErr_BadArgument", I32)
            give(Value(ADDRESS, "null"))
        words, buffers = stack(I64, _MAX_ARGUMENTS), stack(I64, _MAX_ARGUMENTS * _BUFFER_WORDS)
        with loop(count) as i:
            argument, buffer = Pointer(ADDRESS, objects.name)[i], buffers + i * _BUFFER_WORDS
            buffer[0] = buffer[_OWNER] = 0
            with when(kinds[i].equals(INTEGER)):
                words[i] = call("PyLong_AsLongLong", I64, argument)
            with when(kinds[i].equals(REAL)):
                words[i] = call("PyFloat_AsDouble", F64, argument)
            with when(kinds[i] >= ANY_ARRAY):
                with when(~argument.equals(none) & _succeeded()):
                    _borrow(argument, buffer)
                    with when(_succeeded() & (kinds[i] > ANY_ARRAY) & ~buffer[_ITEM_SIZE].equals(kinds[i].to(I64))):
                        call("PyErr_BadArgument", I32)
                words[i] = buffer[0]
        result = Variable(Value(ADDRESS, "null"))
        with when(_succeeded()):
            interpreter = call("PyEval_SaveThread", ADDRESS)
            pool.run(Pointer(I64, state.name), kernel, words + 1, words[0])
            call("PyEval_RestoreThread", None, interpreter)
            call("Py_IncRef", None, none)
            result.value = none
        with loop(count) as i:
            call("PyBuffer_Release", None, buffers + i * _BUFFER_WORDS)
        give(result.value)
