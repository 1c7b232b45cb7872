"""Repacked weights, decoded by MLX, against the gguf package's decoding of the same bytes."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.blocks import SCALE_OFFSETS, InMemory, Type, random_matrix

from mlx_run.errors import NumericalError, UnsupportedError
from mlx_run.quant.files.matrices import Matrix, side_by_side, stack
from mlx_run.quant.files.stored_types import COMMON_GGML_TYPES, ggml_stored_type
from mlx_run.quant.forms import AFFINE_BITS, Affine
from mlx_run.quant.planes import PLANES
from mlx_run.quant.products import Products
from mlx_run.quant.repack import filling as repack
from mlx_run.quant.repack.filling import Planner, Repacker

SAME_CODES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K"]
REQUANTISED = [each.name for each in map(ggml_stored_type, Type) if each.block > 1 and each.form]
REQUANTISED = [name for name in REQUANTISED if name not in (*SAME_CODES, "Q3_K", "MXFP4")]
seeds = st.integers(0, 2**32 - 1)
shapes = st.sampled_from([(1, 256), (5, 512), (3, 2, 256)])


def dense_matrix(values, name="F32"):
    data = gguf.quantize(values, Type[name]).view(np.uint8)
    return Matrix.of(InMemory(ggml_stored_type(Type[name]), values.shape, data))


def decoded(packed):
    return np.array(packed.form.decode(packed.arrays)) * packed.factor


def repacked(matrix, dtype=mx.float32, quantize=None):
    return Repacker(Products(dtype), quantize).packed(matrix)


def test_listed_types_agree_with_the_gguf_package():
    for type_id in COMMON_GGML_TYPES.keys() - {4}:
        stored = COMMON_GGML_TYPES[type_id]
        assert (stored.name, stored.block, stored.size) == (Type(type_id).name, *gguf.GGML_QUANT_SIZES[Type(type_id)])


@pytest.mark.parametrize("name", SAME_CODES)
@given(seeds, shapes, st.sampled_from([(mx.float32, 1e-6), (mx.float16, 1e-3), (mx.bfloat16, 8e-3)]))
def test_moved_codes_differ_only_by_the_rounding_of_scales(name, seed, shape, precision):
    (matrix, expected), (dtype, rounding) = random_matrix(name, shape, seed), precision
    np.testing.assert_allclose(decoded(repacked(matrix, dtype)), expected, atol=3 * rounding * np.abs(expected).max())


@given(seeds, shapes, st.sampled_from([1e-5, 1e-3, 0.1, 50]))
def test_q3_k_keeps_its_codes_and_rounds_scales_to_e4m3(seed, shape, size):
    matrix, expected = random_matrix("Q3_K", shape, seed, size)
    packed = repacked(matrix, mx.float16)
    smallest_step = 4 * 2.0**-10 * packed.factor
    np.testing.assert_allclose(decoded(packed), expected, rtol=1 / 16, atol=smallest_step)
    assert smallest_step <= 4 * size or not expected.any()


def test_q3_k_of_trained_size_is_lifted_little_enough_for_float16():
    assert 1 < 1 / repacked(random_matrix("Q3_K", (64, 256), 0, 6e-4)[0], mx.float16).factor <= 128


@pytest.mark.parametrize("name", [*PLANES, "MXFP4"])
@settings(max_examples=4)
@given(seeds, shapes, st.sampled_from([mx.float32, mx.bfloat16]))
def test_planes_and_mxfp4_are_exact_in_any_dtype(name, seed, shape, dtype):
    matrix, expected = random_matrix(name, shape, seed)
    (stored,) = matrix.types
    packed = Repacker(Products(dtype)).make(matrix, stored.planes or stored.form, dtype)
    np.testing.assert_array_equal(decoded(packed), expected)


@pytest.mark.parametrize("name", REQUANTISED)
def test_a_wider_form_is_what_mlx_makes_of_the_exact_weights(name, monkeypatch):
    monkeypatch.setattr(repack, "SLICE_WEIGHTS", 2 * 256)
    matrix, expected = random_matrix(name, (3, 3, 256), 0)
    assert_quantised(repacked(matrix, mx.float16), expected)


def assert_quantised(packed, expected):
    wanted = mx.quantize(mx.array(expected), packed.form.group, packed.form.bits)
    assert all(mx.array_equal(got, want.astype(got.dtype)) for got, want in zip(packed.arrays, wanted, strict=True))


class Timed(Products):
    def __init__(self, dtype, ratio):
        super().__init__(dtype)
        self.slowdown = lambda form: ratio


@pytest.mark.parametrize(
    ("dtype", "slowdown", "compact", "in_planes"),
    [
        (mx.float16, 0.9, False, ["Q4_K", "Q6_K"]),
        (mx.float16, 1.1, False, ["Q6_K"]),
        (mx.float16, 2, False, []),
        (mx.float16, 2, True, ["Q4_K", "Q6_K"]),
        (mx.float16, np.inf, True, []),
        (mx.float32, np.inf, False, ["Q6_K"]),
    ],
)
def test_the_form_follows_speed_memory_and_precision(dtype, slowdown, compact, in_planes):
    planner = Planner(Timed(dtype, slowdown), compact=compact)
    forms = {name: planner.form_of(ggml_stored_type(Type[name]), 256) for name in ("Q4_K", "Q6_K")}
    assert [name for name, form in forms.items() if form == PLANES[name]] == in_planes


@pytest.mark.parametrize("name", [*PLANES, *SAME_CODES[:5], "MXFP4", "TQ2_0", "F32", "F16", "BF16"])
@pytest.mark.parametrize(("dtype", "quantize"), [(mx.float32, None), (mx.bfloat16, None), (mx.float16, 2)], ids=str)
def test_a_number_that_is_not_finite_is_refused(name, dtype, quantize):
    is_dense = name.endswith(("F32", "F16"))
    matrix = dense_matrix(np.ones((2, 256), np.float32), name) if is_dense else random_matrix(name, (2, 256), 0)[0]
    data, start = matrix.runs[0].tensor.data, 48 if name == "IQ1_M" else SCALE_OFFSETS.get(name, (0,))[-1]
    data[-1, start : start + 8] = 0xFF
    with pytest.raises(NumericalError, match="not finite"):
        repacked(matrix, dtype, quantize)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_so_is_one_in_a_vector_or_a_router(poison):
    repacker, values = Repacker(Products(mx.float16)), np.float32([1, poison])
    with pytest.raises(NumericalError, match="not finite"):
        repacker.vector([dense_matrix(values)])
    with pytest.raises(NumericalError, match="not finite"):
        repacker.exact(dense_matrix(values[None]))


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
    assert_quantised(packed, values)


def test_quantising_never_widens_a_type():
    matrix, expected = random_matrix("Q4_K", (4, 256), 0)
    assert repacked(matrix, quantize=8).form == Affine(4, 32)
    assert_quantised(repacked(matrix, quantize=3), expected)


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
    np.testing.assert_array_equal(decoded(repacked(matrix.transposed())), expected.T)
    assert_quantised(repacked(matrix.transposed(), mx.float16), expected.T.copy())


def test_a_type_that_cannot_be_a_weight_is_named():
    with pytest.raises(UnsupportedError, match="I32"):
        repacked(Matrix.of(InMemory(ggml_stored_type(Type.I32), (2, 32), np.zeros(256, np.uint8))))
