"""Native threads that share a kernel's tasks with its caller.

Each thread has a stretch of the tasks, so that it reads memory in order, and then takes what is left of the others'.
The caller therefore never waits for a thread that is asleep. A caller that finds the pool in use works alone.
"""

import ctypes
import math
import os
from contextlib import suppress
from pathlib import Path

from mlx_run.quant.jit.assembly import assign, target
from mlx_run.quant.jit.control import Variable, function, loop, when, while_
from mlx_run.quant.jit.values import ADDRESS, BOOL, I32, I64, Index, Pointer, Value, call

MAX_THREADS = 64
# About a millisecond, which outlasts the pause between two tokens. Yielding sooner would hand the processor to any
# background process, however low its priority.
SPINS = 1 << 16

# Where the shared words lie. Those that different threads write are on different cache lines.
_LINE = 16
_EPOCH, _KERNEL, _ARGUMENTS, _TASKS, _THREADS, _PROCESSOR = range(6)  # the epoch is odd while a job is open
_IN_USE, _WORKING, _SLEEPING, _SEMAPHORE, _STARTED, _TAKEN = range(_LINE, 7 * _LINE, _LINE)

state = (ctypes.c_int64 * (_TAKEN + MAX_THREADS * _LINE))()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(state))  # the threads outlive the interpreter


def thread_count(cgroup_limit: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """One for each processor that this process may use."""
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no limit is spelt "max"
        quota, period = map(int, cgroup_limit.read_text().split())
        count = min(count, math.ceil(quota / period))
    return min(count, MAX_THREADS)


def start(worker: int) -> None:
    """Start threads at the address of the function "worker". A forked child, which has none, calls this again."""
    libc = ctypes.CDLL(None)
    ctypes.memset(state, 0, ctypes.sizeof(state))
    libc.sem_init(ctypes.byref(state, 8 * _SEMAPHORE), 0, 0)
    state[_THREADS] = thread_count()
    for _ in range(state[_THREADS] - 1):  # if one cannot start, the others do its share
        libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, ctypes.c_void_p(worker), state)


def _atomic(operation: str, word: Pointer, operand: Index) -> Value:
    """Returns the old value."""
    return Value(I64, assign(f"atomicrmw {operation} {word}, {I64(operand)} seq_cst"))


def _read(word: Pointer) -> Value:
    return Value(I64, assign(f"load atomic i64, {word} seq_cst, align 8"))


def _processor() -> Value:
    return call("sched_getcpu", I32).to(I64)


def _spin(spins: Variable) -> None:
    spins.value += 1
    if target().is_x86:
        call("llvm.x86.sse2.pause", None)
    else:
        call("llvm.aarch64.hint", None, I32(1))


def _work(pool: Pointer, thread: Value) -> None:
    kernel, arguments = pool.view(ADDRESS)[_KERNEL], pool.view(ADDRESS)[_ARGUMENTS]
    tasks, threads = pool[_TASKS], pool[_THREADS]
    with loop(threads) as turn:
        owner = (thread + turn) % threads
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        task = Variable(first)

        def take() -> Value:
            task.value = first + _atomic("add", pool + (_TAKEN + owner * _LINE), 1)
            return task.value < end

        with while_(take):
            call(kernel.name, None, arguments, task.value)


def write_worker() -> None:
    with function("worker", None, ADDRESS) as (address,):
        pool = Pointer(I64, address.name)
        thread = _atomic("add", pool + _STARTED, 1) + 1
        done, spins = Variable(I64(0)), Variable(I64(0))
        with while_(lambda: BOOL(1)):
            epoch = _read(pool + _EPOCH)
            is_in_the_way = _processor().equals(_read(pool + _PROCESSOR))
            with when(is_in_the_way):  # the machine is busy, and the caller does better alone
                call("sched_yield", I32)
                spins.value += SPINS // 1024
            with when((epoch & 1).equals(1) & (epoch > done.value) & ~is_in_the_way):
                _atomic("add", pool + _WORKING, 1)
                with when(_read(pool + _EPOCH).equals(epoch)):  # still open, and now the caller will wait
                    _work(pool, thread)
                _atomic("sub", pool + _WORKING, 1)
                done.value, spins.value = epoch, 0
            _spin(spins)
            # A job that opens just now is missed, which is harmless.
            with when(spins.value > SPINS):
                _atomic("add", pool + _SLEEPING, 1)
                call("sem_wait", I32, pool + _SEMAPHORE)
                spins.value = 0


def run(pool: Pointer, kernel: Value, arguments: Pointer, tasks: Value) -> None:
    """Write the caller's side: `kernel(arguments, task)` for each task."""
    is_shared = Variable(BOOL(0))
    with when(tasks > 1):
        is_shared.value = _atomic("xchg", pool + _IN_USE, 1).equals(0)
    with when(~is_shared.value), loop(tasks) as task:
        call(kernel.name, None, arguments, task)
    with when(is_shared.value):
        pool[_KERNEL], pool[_ARGUMENTS], pool[_TASKS] = kernel, Value(ADDRESS, arguments.name), tasks
        pool[_PROCESSOR] = _processor()
        with loop(pool[_THREADS]) as thread:
            pool[_TAKEN + thread * _LINE] = 0
        _atomic("add", pool + _EPOCH, 1)
        with loop(_atomic("xchg", pool + _SLEEPING, 0)):
            call("sem_post", I32, pool + _SEMAPHORE)
        _work(pool, I64(0))
        _atomic("add", pool + _EPOCH, 1)
        spins = Variable(I64(0))
        with while_(lambda: _read(pool + _WORKING) > 0):
            _spin(spins)
            with when(spins.value > SPINS):  # the worker may be waiting for this processor
                call("sched_yield", I32)
        _atomic("xchg", pool + _IN_USE, 0)
