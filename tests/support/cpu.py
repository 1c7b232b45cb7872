"""Processors to compile for, and random weights, for the tests of the CPU kernels."""

import sys
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support.blocks import random_matrix

from mlx_run.quant.forms import DENSE
from mlx_run.quant.packed import Packed
from mlx_run.quant.planes import Planes
from mlx_run.quant.products import Products
from mlx_run.quant.repack.filling import Repacker

if sys.platform != "linux":
    pytest.skip("the CPU kernels are for Linux", allow_module_level=True)

from mlx_run.quant.jit.target import Target, host

OLDER = {"avx2": ("haswell", "+avx2,+fma,+f16c"), "sse2": ("x86-64", "+sse2")}
RARER = {
    "avx512": ("skylake-avx512", "+avx512f,+avx512bw,+avx512vl,+avx2,+fma,+f16c"),
    "avxvnni": ("haswell", "+avx2,+fma,+f16c,+avxvnni"),
}


def runnable(processors):
    targets = {name: Target(host().triple, *processor) for name, processor in processors.items()}
    needs = {name: target.features.replace("+", "").split(",") for name, target in targets.items()}
    return {name: target for name, target in targets.items() if host().has(*needs[name])}


TARGETS = {"host": host(), **runnable(OLDER)}
ALL_TARGETS = {**TARGETS, **runnable(RARER)}
on_targets = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def normal(seed, *shape):
    return mx.array(np.random.default_rng(seed).standard_normal(shape, np.float32))


def wide(array):
    return np.array(array.astype(mx.float32), np.float64)


def random_weight(seed, form, dtype, *shape, factor=1.0):
    """The packed weight, and its values in float64."""
    if isinstance(form, Planes):
        matrix, values = random_matrix(form.name, shape, seed)
        packed = Repacker(Products(dtype)).make(matrix, form, dtype)
        return replace(packed, factor=factor), values.astype(np.float64) * factor
    values = normal(seed, *shape) / shape[-1] ** 0.5
    if form == DENSE:
        return Packed(form, values.astype(dtype), factor=factor), wide(values.astype(dtype)) * factor
    twice = mx.stack([values, values])  # MLX quantises only multiples of 32 numbers
    arrays = form.encode(twice, dtype)
    packed = Packed(form, arrays[0][0], tuple(array[0] for array in arrays[1:]), factor)
    return packed, wide(form.decode(arrays)[0]) * factor


def relative_error(got, want):
    """The root mean square, as a share of the reference's."""
    assert got.shape == want.shape
    return np.linalg.norm(wide(got) - want) / np.linalg.norm(want)
