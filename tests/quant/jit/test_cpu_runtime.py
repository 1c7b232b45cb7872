"""The compiler's cache, the launcher, the thread pool and memory."""

import ctypes
import mmap
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support.cpu import TARGETS, normal, on_targets, random_weight, relative_error, wide

from mlx_run.archs.ops.cpu.ops import CpuOps
from mlx_run.archs.ops.specs import AttentionSpec, LayerCache, Span
from mlx_run.quant.cpu.operand import Operand
from mlx_run.quant.forms import DENSE, NVFP4, Affine
from mlx_run.quant.jit import compiler, launcher, pool
from mlx_run.quant.jit.kernel import Floats, Int, Ints, kernel
from mlx_run.quant.jit.numbers import exp, narrow, widen
from mlx_run.quant.jit.target import Target, host
from mlx_run.quant.jit.values import BF16, F16
from mlx_run.quant.jit.vectors import parts
from mlx_run.quant.packed import host_bytes
from mlx_run.quant.planes import PLANES

Q5 = Affine(5, 32)


@kernel
def count_visits(task: Int, visits: Ints):
    visits[task] += 1


@kernel
def apply(_: Int, x: Floats, out: Floats, size: Int, *, number):
    for part in parts(size):
        part.store(out, widen(narrow(part.load(x), number)) if number else exp(part.load(x)))


def applied(target, x, number=None):
    out = np.empty(x.shape, np.float32)
    apply(target, number=number)(1, x, out, x.size)
    return out


def run_script(body, home):
    """In a new process, in which `visit()` runs a kernel on the pool and checks it."""
    start = """
import os, sys, time, mlx.core as mx, numpy as np
from mlx_run.quant.jit import compiler
from mlx_run.quant.jit.target import host
from mlx_run.quant.forms import DENSE
from mlx_run.quant.cpu.layout import DenseLayout
from mlx_run.quant.cpu.lookup import look_up
def visit():
    out, kernel = np.zeros((500, 40), np.float32), look_up(host(), layout=DenseLayout(DENSE, mx.float32))
    kernel(500, np.arange(500), np.ones((500, 40), np.float32), None, None, 500, 40, 2, out)
    assert (out == 2).all()
"""
    environment = {**os.environ, "MLX_RUN_HOME": str(home)}
    command = [sys.executable, "-c", start + body]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_warm_start_compiles_nothing_and_a_damaged_cache_is_mended(tmp_path):
    run_script("visit()", tmp_path)
    run_script("compiler.compile_object = None; visit()", tmp_path)
    first, second = stored = sorted((tmp_path / "kernels").iterdir())
    before = [path.read_bytes() for path in stored]
    first.write_bytes(before[0][:-9] + b"?" + before[0][-8:])
    second.write_bytes(b"")
    run_script("visit()", tmp_path)
    assert [path.read_bytes() for path in stored] == before


def test_kernels_run_without_a_cache_after_a_fork_and_on_one_processor(tmp_path):
    (tmp_path / "file").touch()
    script = """
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
visit()
for processors in (os.sched_getaffinity(0), [min(os.sched_getaffinity(0))]):
    os.sched_setaffinity(0, processors)
    if not (child := os.fork()):
        visit()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
    run_script(script, tmp_path / "file" / "home")


def test_every_task_runs_once_whoever_else_is_calling():
    def call_often(seed):
        for tasks in np.random.default_rng(seed).integers(0, 300, 2000).tolist():
            visits = np.zeros(300, np.int64)
            count_visits(host())(tasks, visits)
            assert (visits == (np.arange(300) < tasks)).all()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(call_often, range(3)))


def test_idle_workers_fall_asleep():
    count_visits(host())(9, np.zeros(9, np.int64))
    for _ in range(1000):
        if pool.state[pool._SLEEPING] == pool.state[pool._THREADS] - 1:
            return
        threading.Event().wait(0.01)
    pytest.fail("a worker is still spinning")


@pytest.mark.parametrize(("limit", "most"), [("100000 100000\n", 1), ("150000 100000\n", 2), ("max 100000\n", 64)])
def test_the_thread_count_obeys_a_container(tmp_path, limit, most):
    (tmp_path / "cpu.max").write_text(limit)
    assert pool.thread_count(tmp_path / "cpu.max") == min(most, len(os.sched_getaffinity(0)))


def test_bad_arguments_raise_and_leak_nothing():
    launch, visits = count_visits(host()), np.zeros(4, np.int64)
    references = sys.getrefcount(visits)
    for arguments in [(4,), (4, visits, visits), (4, "text"), (1.5, visits), (4, visits.view(np.int32))]:
        with pytest.raises(TypeError):
            launch(*arguments)
    del arguments
    launch(4, visits)
    references -= sys.getrefcount(visits)
    assert visits.tolist() == [1] * 4 and references == 0


@on_targets
def test_narrow_numbers_round_as_mlx_does(target):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        between = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate([halves, between, np.nextafter(between, np.inf), np.float32([65520, 1e38, 1e-30])])
    for number, dtype in [(F16, mx.float16), (BF16, mx.bfloat16)]:
        np.testing.assert_array_equal(applied(target, x, number), wide(mx.array(x).astype(dtype)))


@on_targets
def test_exp(target):
    x = np.linspace(-87, 87, 10_001, dtype=np.float32)
    np.testing.assert_allclose(applied(target, x), np.exp(x.astype(np.float64)), rtol=4e-7)
    np.testing.assert_array_equal(applied(target, np.float32([-np.inf, -88, 0, np.nan])), [0, 0, 1, np.nan])


def fenced(array):
    """A copy that ends where unreadable memory begins."""
    source = host_bytes(array)
    size = -(-source.size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    memory[size - source.size : size] = source
    return memory[size - source.size : size]


@pytest.mark.parametrize("target", [TARGETS[name] for name in ("host", "avx2") if name in TARGETS], ids=lambda t: t.cpu)
@pytest.mark.parametrize(("form", "columns"), [(DENSE, 23), (Q5, 96), (NVFP4, 528), (PLANES["Q3_K"], 256)], ids=str)
@pytest.mark.parametrize("tokens", [3, 11])
def test_products_stay_inside_their_arrays(target, form, columns, tokens):
    (weight, values), x = random_weight(0, form, mx.float16, 35, columns), normal(1, tokens, columns)
    operand, out = Operand(weight, target, rounds=True), fenced(normal(2, tokens, 35)).view(np.float32)
    operand._arrays = [*map(fenced, weight.arrays), None, None][:3]
    operand.multiply(fenced(x).view(np.float32).reshape(x.shape), None, out, 35, 0)
    assert relative_error(mx.array(out.reshape(tokens, 35)), wide(x) @ values.T) < 0.012


def test_allocated_arrays_are_aligned_zeros_that_do_not_overlap():
    allocate = CpuOps(mx.float16).allocate
    for _ in range(2):  # the second round may be given the memory of the first
        arrays = [allocate(shape, mx.bfloat16) for shape in [(3, 5), (2, 700, 900), (7,)]]
        for array in arrays:
            memory = host_bytes(array)
            assert memory.ctypes.data % 64 == 0 and not memory.any()
            memory[:] = 0x3F
        assert [array.shape for array in arrays] == [(3, 5), (2, 700, 900), (7,)]
        assert all((array > 0).all() for array in arrays)


def test_mlx_holds_nothing_of_pythons_after_an_allocation(monkeypatch):
    """Or the process could abort as it exits. The race is lost only now and then, so this tries many times."""
    files, load = [], mx.load
    monkeypatch.setattr(mx, "load", lambda file, **options: files.append(weakref.ref(file)) or load(file, **options))
    for _ in range(200):
        CpuOps(mx.float16).allocate((8, 8), mx.float16)
        assert files[-1]() is None


def test_the_kernels_compile_for_arm(monkeypatch):
    """Each kernel of a small pass is compiled for Arm too, though only the host's can run."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    arm, load = Target("aarch64-unknown-linux-gnu", "generic", "+neon"), compiler.load
    objects = [compiler.compile_object(launcher.write_runtime, arm)]

    def load_both(write, *rest):
        objects.append(compiler.compile_object(write, arm))
        return load(write, *rest)

    monkeypatch.setattr(compiler, "load", load_both)
    ops, spec = CpuOps(mx.float16, replace(host())), AttentionSpec(2, 1, 24, 0.2)  # a target with no kernels yet
    weight, _ = random_weight(0, NVFP4, mx.float16, 96, 32)
    for tokens in (1, 40):
        cache = LayerCache(ops.allocate((2, 40, 24), mx.float16))
        ops.attend(ops.linear(normal(0, tokens, 32), (weight,)), [Span(cache, 0, tokens)], spec)
    assert len(objects) >= 8
    assert {int.from_bytes(code[18:20], "little") for code in objects} == {183}  # ELF's number for AArch64
    assert not any(b"__extend" in code or b"__trunc" in code for code in objects)  # float16 needs no library
