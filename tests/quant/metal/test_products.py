"""The product kernels against the weights that the gguf package decodes."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.blocks import random_matrix
from support.float64 import normal, wide

from mlx_run.quant.forms import DENSE, Affine
from mlx_run.quant.metal import launches, samples
from mlx_run.quant.metal.kernel import variant_of
from mlx_run.quant.metal.launches import Product
from mlx_run.quant.metal.products import MetalProducts
from mlx_run.quant.packed import Packed
from mlx_run.quant.planes import PLANES, Planes
from mlx_run.quant.products import Products
from mlx_run.quant.repack.filling import Repacker

# As a share of the largest result. In 16 bits, a prompt's weights are rounded too.
ALLOWED = {mx.float32: 3e-6, mx.float16: 2e-3, mx.bfloat16: 1.5e-2}
NAMES = list(PLANES)


def planes(name, *shape):
    matrix, values = random_matrix(name, shape, seed=len(name))
    return Repacker(Products(mx.float32)).make(matrix, PLANES[name], mx.float32), values.astype(np.float64)


def assert_close(got, want, dtype):
    assert (got.shape, got.dtype) == (want.shape, dtype)
    np.testing.assert_allclose(wide(got), want, rtol=0, atol=ALLOWED[dtype] * np.abs(want).max())


def assert_fused(products, x, parts):
    got, start = products.linear(x, tuple(packed for packed, _ in parts)), 0
    for _, values in parts:
        assert_close(got[:, start : start + len(values)], wide(x) @ values.T, x.dtype)
        start += len(values)
    assert got.shape[1] == start


@pytest.fixture
def products(no_fallback):
    return MetalProducts(mx.float32)


@pytest.mark.parametrize("names", [NAMES[:7], NAMES[7:]], ids=["k-quants and IQ4", "grids"])
@pytest.mark.parametrize(("tokens", "kernel", "width"), [(1, "vectors", 1280), (5, "strips", 768), (17, "tiles", 512)])
def test_every_type_in_every_kernel(products, names, tokens, kernel, width):
    assert_fused(products, normal(tokens, width), [planes(name, 5 + 4 * i, width) for i, name in enumerate(names)])
    assert products.kernels[kernel].passed


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [(2, mx.float16), (3, mx.bfloat16), (9, mx.float16), (16, mx.bfloat16), (45, mx.bfloat16), (197, mx.float16)],
)
def test_every_tile_with_rows_that_end_inside_a_turn(no_fallback, tokens, dtype):
    assert_fused(MetalProducts(dtype), normal(tokens, 96, dtype=dtype), [planes("IQ4_NL", 67, 96)])


@pytest.mark.parametrize("tokens", [1, 21])
def test_neighbours_in_mlxs_forms_join_without_a_concatenation(products, monkeypatch, tokens):
    arrays, dense = mx.quantize(normal(70, 256), 32, 4), normal(3, 256)
    affine = Packed(Affine(4, 32), arrays[0], tuple(arrays[1:])), wide(mx.dequantize(*arrays, 32, 4))
    parts, x = [affine, planes("Q6_K", 19, 256), (Packed(DENSE, dense), wide(dense))], normal(tokens, 256)
    assert_fused(products, x, parts)
    monkeypatch.delattr(mx, "concatenate")
    assert_fused(products, x, parts)


@pytest.mark.parametrize("tokens", [1, 37])
def test_each_head_has_its_own_matrix(products, tokens):
    (stack, values), x = planes("Q3_K", 3, 18, 256), normal(tokens, 3, 256)
    assert_close(products.per_head(x, stack), np.einsum("thi,hoi->tho", wide(x), values), mx.float32)


@pytest.mark.parametrize("transpose", [True, False])
def test_some_heads_expand_a_latent_without_the_twin(products, monkeypatch, transpose):
    stack, values = planes("Q6_K", 4, 18, 256)
    x, heads = normal(1, 40, 256 if transpose else 18), replace(stack, factor=0.5)[1:3]
    products.multiply(x, heads, transpose)  # the check uses the twin
    monkeypatch.setattr(Planes, "decode", None)
    want = wide(x) @ (values[1:3].swapaxes(1, 2) if transpose else values[1:3]) / 2
    assert_close(products.multiply(x, heads, transpose), want, mx.float32)


def test_a_few_tokens_and_their_experts(products):
    (gate, gates), (up, ups), x = planes("Q3_K", 5, 9, 256), planes("Q6_K", 5, 20, 256), normal(2, 1, 256)
    rows, experts = [0, 0, 1, 1], [4, 0, 2, 4]
    got = products.gather(x, (gate, up), mx.array(rows, mx.uint32), mx.array(experts, mx.uint32))
    assert_close(got, wide(x)[rows] @ np.concatenate([gates, ups], 1)[experts].swapaxes(1, 2), mx.float32)


@pytest.mark.parametrize("share", [2, 8, 30])
@settings(max_examples=8)
@given(st.lists(st.integers(0, 3), min_size=6, max_size=6).filter(any), st.integers(0, 5))
def test_sorted_experts_however_unevenly_chosen(products, share, popularity, short):
    (stack, values), count = planes("Q3_K", 6, 17, 256), 6 * share - short
    chosen = np.sort(np.random.default_rng(short).choice(6, count, p=np.divide(popularity, sum(popularity))))
    x = normal(count, 1, 256)
    got = products.gather(x, (stack,), None, mx.array(chosen, mx.uint32))
    assert_close(got, wide(x) @ values[chosen].swapaxes(1, 2), mx.float32)


@pytest.mark.parametrize(("name", "width"), [("Q4_K", 4352), ("IQ4_NL", 96)])
def test_rows_of_a_table(products, name, width):
    (table, values), ids = planes(name, 11, width), [10, 0, 3, 3]
    assert_close(products.lookup(table, mx.array(ids, mx.uint32)), values[ids], mx.float32)
    assert products.kernels["lookup"].passed


@pytest.mark.parametrize(("tokens", "kernel"), [(1, "vectors"), (5, "strips"), (17, "tiles")])
def test_a_scaled_matrix_stays_on_the_kernels(products, tokens, kernel):
    """As the embedding and the head of Granite and Gemma are."""
    packed, values = planes("Q3_K", 11, 256)
    scaled = replace(packed, factor=0.3)
    assert_fused(products, normal(tokens, 256), [(scaled, values * 0.3)])
    assert_close(products.lookup(scaled, mx.array([4], mx.uint32)), values[4:5] * 0.3, mx.float32)
    assert products.kernels[kernel].passed
    assert products.kernels["lookup"].passed


def test_a_matrix_of_a_few_blocks_goes_to_the_twin(products):
    assert_fused(products, normal(1, 256), [planes("Q6_K", 3, 256)])
    assert not products.kernels["vectors"].passed


def test_the_kernels_understand_every_row_of_the_table():
    assert all(map(launches.is_decoded, PLANES.values()))


COUNTS = st.sampled_from([1, 2, 3, 7, 8, 9, 20, 40, 250, 1300])


@settings(max_examples=100)
@given(
    COUNTS,
    st.sampled_from([1, 2, 9, 40]),
    st.sampled_from([1, 3, 90]),
    st.sampled_from(["", "heads", "rows", "sorted"]),
)
def test_every_call_has_samples_of_its_own_variant(count, members, neighbours, way):
    stack = (members,) if way else ()
    weights = samples.random_weights(PLANES["Q6_K"], (*stack, 8, 256), mx.float32)
    fused, indices = (weights, Packed(DENSE, mx.zeros((*stack, neighbours, 256)))), mx.zeros(count, mx.uint32)
    call = {
        "": Product(mx.zeros((count, 256)), fused),
        "heads": Product(mx.zeros((count, members, 256)), (weights,)),
        "rows": Product(mx.zeros((1, 1, 256)), fused, indices, indices),
        "sorted": Product(mx.zeros((count, 1, 256)), fused, None, indices),
    }[way]
    ((sample,),) = samples.product(call)
    assert len({variant_of(launches.product(Products(mx.float32), each)) for each in (call, sample)}) == 1
