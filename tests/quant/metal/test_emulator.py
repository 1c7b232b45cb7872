"""The emulator finds faults planted in the shipped kernels."""

import mlx.core as mx
import pytest
from support.emulator import KernelFault
from support.emulator.toolchain import CompileError
from support.float64 import normal

from mlx_run.archs.ops.metal import launches
from mlx_run.archs.ops.specs import Norm, Routing
from mlx_run.quant.metal import kernel
from mlx_run.quant.metal.launches import Product, product
from mlx_run.quant.metal.samples import random_weights
from mlx_run.quant.planes import PLANES
from mlx_run.quant.products import Products

SHORT_ROWS = launches.softmax(normal(48, 1, 5), 1.0, None, True)
LONG_ROWS = launches.softmax(normal(2, 1, 600), 1.0, None, True)
BFLOAT_ROWS = launches.softmax(normal(2, 1, 9, dtype=mx.bfloat16), 1.0, None, True)
CONSTANT_ROW = launches.softmax(normal(1, 1, 5), 1.0, None, True)
NORM = launches.norm(mx.float32, normal(2, 300), Norm(normal(300), normal(300), 1e-5))
ROUTE = launches.route(mx.float32, normal(2, 16), Routing("softmax", 2))
PRODUCT = product(
    Products(mx.float32), Product(normal(5, 256), (random_weights(PLANES["Q6_K"], (9, 256), mx.float32),))
)
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"


def run(launch):
    return kernel.run(kernel.build(launch), launch)


@pytest.mark.parametrize(
    ("launch", "sound", "faulty", "finding"),
    [
        (SHORT_ROWS, "best = Limits<float>::finite_min", "best = row_scores[first]", "out of bounds: scores"),
        (LONG_ROWS, "if (key < uint(keys))", "if (key <= uint(keys))", "race on shares"),
        (SHORT_ROWS, "if (key < uint(keys))", "if (key + 1 < uint(keys))", "unwritten output shares"),
        (SHORT_ROWS, "float held[READS]", "float held[READS - 1]", "out of bounds: element 3"),
        (SHORT_ROWS, "lane < simd_count ? partial[lane] : 0.0f", "partial[lane]", "uninitialised read of totals"),
        (SHORT_ROWS, "value = simd_sum(value)", "if (lane < 9) value = simd_sum(value)", "divergent SIMD call"),
        (SHORT_ROWS, "row_shares[key] =", "row_shares[key] +=", "uninitialised read of shares"),
        (LONG_ROWS, BARRIER, "", "race on bests|uninitialised read of bests"),
        (LONG_ROWS, "mem_threadgroup", "mem_none", "race on bests"),
        (LONG_ROWS, "mem_threadgroup", "mem_device", "race on bests"),
        (LONG_ROWS, BARRIER, f"if (lane == 0) {BARRIER}\nelse {BARRIER}", "divergent barrier"),
        (NORM, "sum_over_group(square, squares", "sum_over_group(square, sums", "race on sums"),
        (ROUTE, "if (lane == 0) {", "{", "race on chosen"),
        (ROUTE, "LOGIT(pick)", "LOGIT(pick - 17)", "out of bounds"),
        (PRODUCT, "(const device uint4*)codes", "(const device uint4*)(codes + 1)", "misaligned"),
        (PRODUCT, "high[i] >> shift", "high[i] >> (shift + 32)", "shift by 32"),
        (PRODUCT, "simdgroup_multiply", "if (row > 0) simdgroup_multiply", "divergent SIMD call"),
        (PRODUCT, "min(row, matrix.outputs - 1)", "row", "out of bounds: codes0"),
    ],
)
def test_faults_at_run_time(emulator, plant, launch, sound, faulty, finding):
    before = run(launch)
    with plant(sound, faulty), pytest.raises(KernelFault, match=finding):
        run(launch)
    assert all(map(mx.array_equal, run(launch), before))


@pytest.mark.parametrize(
    ("launch", "sound", "faulty"),
    [
        (CONSTANT_ROW, "auto row_scores", "const device T* row_scores"),
        (SHORT_ROWS, "device T* row_shares", "threadgroup T* row_shares"),
        (SHORT_ROWS, "device T* row_shares", "T* row_shares"),
        (SHORT_ROWS, "float total =", "double total ="),
        (SHORT_ROWS, "max(best, held[i])", "max(best, 0)"),
        (SHORT_ROWS, "float held[READS]", "float held[threads]"),
        (SHORT_ROWS, "max(best, held[i])", "std::max(best, held[i])"),
        (SHORT_ROWS, "held", "fragment"),
        (BFLOAT_ROWS, "static_cast<T>", ""),
    ],
)
def test_source_that_apples_compiler_would_refuse(emulator, plant, launch, sound, faulty):
    with plant(sound, faulty), pytest.raises(CompileError, match="clang refused"):
        run(launch)
