"""Repacked weights, decoded by MLX, against the gguf package's decoding of the same bytes."""

from dataclasses import dataclass

import gguf
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_run.archs.ops.devices import choose_ops
from mlx_run.errors import UnsupportedError
from mlx_run.quant.files.matrices import Matrix, side_by_side, stack
from mlx_run.quant.files.stored_types import COMMON_GGML_TYPES, ggml_stored_type
from mlx_run.quant.files.tensors import Tensor
from mlx_run.quant.forms import AFFINE_BITS, Affine
from mlx_run.quant.products import Products
from mlx_run.quant.repack import filling as repack
from mlx_run.quant.repack.filling import Planner, Repacker

Type = gguf.GGMLQuantizationType
SAME_CODES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"]
SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
SCALE_OFFSETS |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))
REQUANTISED = [
    stored.name
    for stored in map(ggml_stored_type, Type)
    if stored.block > 1 and stored.form and stored.name not in (*SAME_CODES, "Q3_K")
]
seeds = st.integers(0, 2**32 - 1)
shapes = st.sampled_from([(1, 256), (5, 512), (3, 2, 256)])


@dataclass(frozen=True, eq=False)
class InMemory(Tensor):
    data: np.ndarray

    def read(self, start, stop):
        return self.data.reshape(-1, self.row_bytes)[start:stop].copy()


def random_matrix(name, shape, seed, size=1e-3):
    """Random blocks, with zero and negative scales among them, and what the gguf package makes of them."""
    random, stored = np.random.default_rng(seed), ggml_stored_type(Type[name])
    blocks = random.integers(0, 256, (np.prod(shape) // stored.block, stored.size), np.uint8)
    if name in ("IQ1_M", "MXFP4", "NVFP4"):  # their scales are not plain float16 numbers: keep exponents moderate
        columns, value = {"IQ1_M": (slice(55, 56), 0x20), "MXFP4": (slice(1), 120), "NVFP4": (slice(4), 0x20)}[name]
        blocks[:, columns] = blocks[:, columns] % 4 + value
    else:
        for offset in SCALE_OFFSETS.get(name, (0,)):
            scales = random.uniform(0.3, 1, (len(blocks), 1)) * random.choice([-size, 0, size], (len(blocks), 1))
            blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return Matrix.of(InMemory(stored, shape, blocks)), gguf.dequantize(blocks, Type[name]).reshape(shape)


def dense_matrix(values, name="F32"):
    data = gguf.quantize(values, Type[name]).view(np.uint8)
    return Matrix.of(InMemory(ggml_stored_type(Type[name]), values.shape, data))


def decoded(packed):
    return np.array(packed.form.decode(packed.arrays)) * packed.factor


def repacked(matrix, dtype=mx.float32, quantize=None):
    return Repacker(Products(dtype), quantize).packed(matrix)


def test_listed_types_agree_with_the_gguf_package():
    for type_id, stored in COMMON_GGML_TYPES.items():
        assert (stored.name, stored.block, stored.size) == (Type(type_id).name, *gguf.GGML_QUANT_SIZES[Type(type_id)])


@pytest.mark.parametrize("name", SAME_CODES)
@given(seeds, shapes, st.sampled_from([(mx.float32, 1e-6), (mx.float16, 1e-3), (mx.bfloat16, 8e-3)]))
def test_moved_codes_differ_only_by_the_rounding_of_scales(name, seed, shape, precision):
    (matrix, expected), (dtype, rounding) = random_matrix(name, shape, seed), precision
    np.testing.assert_allclose(decoded(repacked(matrix, dtype)), expected, atol=3 * rounding * np.abs(expected).max())


@given(seeds, shapes, st.sampled_from([1e-5, 1e-3, 0.1, 50]))
def test_q3_k_keeps_its_codes_and_rounds_scales_to_e4m3(seed, shape, size):
    matrix, expected = random_matrix("Q3_K", shape, seed, size)
    packed = repacked(matrix)
    smallest_step = 4 * 2.0**-10 * packed.factor
    np.testing.assert_allclose(decoded(packed), expected, rtol=1 / 16, atol=smallest_step)
    assert smallest_step <= 4 * size or not expected.any()


def test_q3_k_of_trained_size_is_lifted_little_enough_for_float16():
    assert 1 < 1 / repacked(random_matrix("Q3_K", (64, 256), 0, 6e-4)[0]).factor <= 128


@pytest.mark.parametrize("name", REQUANTISED)
@settings(max_examples=8)
@given(seeds, shapes, st.sampled_from([mx.float32, mx.float16]))
def test_other_types_land_on_the_nearest_code(name, seed, shape, dtype):
    matrix, expected = random_matrix(name, shape, seed)
    packed = repacked(matrix, dtype)
    assert_nearest_codes(packed, expected)


def assert_nearest_codes(packed, expected):
    groups = expected.reshape(-1, packed.form.group)
    error = np.abs(decoded(packed) - expected).reshape(groups.shape).max(axis=1)
    half_step = np.ptp(groups, axis=1) / (2**packed.form.bits - 1) / 2
    assert (error <= 1.01 * half_step + 5e-4 * np.abs(groups).max(axis=1) + 1e-7).all()


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_dense_types_convert_as_mlx_converts(name, dtype):
    values = np.random.default_rng(0).normal(size=(7, 24)).astype(np.float32)
    stored = gguf.dequantize(gguf.quantize(values, Type[name]), Type[name])
    assert mx.array_equal(repacked(dense_matrix(values, name), dtype).codes, mx.array(stored).astype(dtype))


@pytest.mark.parametrize("bits", AFFINE_BITS)
@pytest.mark.parametrize("columns, group", [(128, 64), (96, 32)])
def test_quantising_at_load(bits, columns, group):
    values = np.random.default_rng(bits).normal(size=(9, columns)).astype(np.float32)
    packed = repacked(dense_matrix(values), quantize=bits)
    assert packed.form == Affine(bits, group)
    assert_nearest_codes(packed, values)


def test_quantising_never_widens_a_type():
    matrix, expected = random_matrix("Q4_K", (4, 256), 0)
    assert repacked(matrix, quantize=8).form == Affine(4, 32)
    assert_nearest_codes(repacked(matrix, quantize=3), expected)


@pytest.mark.parametrize("name", [*SAME_CODES, "Q2_K", "Q3_K", "Q6_K", "IQ4_NL"])
def test_this_machines_kernels_repack_a_large_matrix_alike(name):
    matrix, _ = random_matrix(name, (1100, 2048), 1)
    ops = choose_ops("float16")
    ours, plain = decoded(Repacker(ops).packed(matrix)), decoded(repacked(matrix, ops.dtype))
    assert (ours != plain).mean() < 1e-3  # a fused multiply-add can tip a weight that lies between two codes


def test_fusing_stacking_and_reordering_across_chunks(monkeypatch):
    monkeypatch.setattr(repack, "CHUNK_WEIGHTS", 3 * 256)
    (gate, gate_values), (up, up_values) = (random_matrix("Q4_K", (2, 8, 256), seed) for seed in (1, 2))
    extra, extra_values = random_matrix("Q4_0", (16, 256), 3)
    order = np.random.default_rng(0).permutation(8)
    matrix = stack([side_by_side([gate.take(order), up]), extra])
    expected = np.concatenate([np.concatenate([gate_values[:, order], up_values], axis=1), extra_values[None]])
    np.testing.assert_allclose(decoded(repacked(matrix)), expected, atol=1e-6)


def test_only_neighbours_of_one_form_fuse_and_the_plan_has_the_real_size():
    parts = [random_matrix(name, (8, 256), 0)[0] for name in ("Q4_K", "Q4_K", "Q6_K")]
    planner, repacker = Planner(Products(mx.float16)), Repacker(Products(mx.float16))
    assert [part.shape for part in planner.fused(parts)] == [(16, 256), (8, 256)]
    assert sum(part.nbytes for part in repacker.fused(parts)) == planner.nbytes == (16 * 5 + 8 * 8.5) * 256 / 8


def test_a_transposed_matrix_keeps_its_values():
    matrix, expected = random_matrix("Q4_K", (32, 256), 0)
    assert_nearest_codes(repacked(matrix.transposed()), expected.T.copy())


def test_a_type_that_cannot_be_a_weight_is_named():
    with pytest.raises(UnsupportedError, match="I32"):
        repacked(Matrix.of(InMemory(ggml_stored_type(Type.I32), (2, 32), np.zeros(256, np.uint8))))
