from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.cpu import ALL_TARGETS, TARGETS, normal, random_weight, relative_error, wide

from mlx_run.quant.cpu.products import CpuProducts
from mlx_run.quant.forms import AFFINE_BITS, DENSE, MXFP4, MXFP8, NVFP4, Affine
from mlx_run.quant.planes import PLANES, Planes

# The kernels treat an affine form's bits and its group apart, so not every pair is compiled.
# IQ2_S and IQ1_S differ from their neighbours in the table only in how files store them, or in the group.
AFFINE = [Affine(bits, group) for bits, group in zip(AFFINE_BITS, (128, 64, 32, 32, 128, 64), strict=True)]
ALL_FORMS = (DENSE, NVFP4, MXFP4, MXFP8, *AFFINE, *(PLANES[name] for name in PLANES if name not in ("IQ2_S", "IQ1_S")))
Q3_K, Q4_K, Q6_K, IQ4_XS = (PLANES[name] for name in ("Q3_K", "Q4_K", "Q6_K", "IQ4_XS"))
Q4, Q5, Q8 = Affine(4, 32), Affine(5, 32), Affine(8, 64)
ROUNDED = 0.012  # int8 activations: a step is 1/127 of the largest of up to 256
EXACT = 2e-6

# Every form on the host; in other types and on other processors, one form for each path through the generator.
ELSEWHERE = {
    "avx2": (DENSE, Q4, Q5, Q8, NVFP4, Q3_K, Q4_K, Q6_K, IQ4_XS),
    "sse2": (Q5, Q3_K, IQ4_XS),
    "avx512": (Q5, IQ4_XS),
    "avxvnni": (Q4_K,),
}
CASES = [
    *(("host", form, mx.float16) for form in ALL_FORMS),
    *(("host", form, mx.float32) for form in (DENSE, Q4, NVFP4, Q4_K, Q6_K)),
    *(("host", form, mx.bfloat16) for form in (DENSE, Q4)),
    *((name, form, mx.float16) for name in ALL_TARGETS for form in ELSEWHERE.get(name, ())),
]


def block_of(form):
    return getattr(form, "block", form.group or 75)


@pytest.mark.parametrize(("target", "form", "dtype"), CASES, ids=str)
@settings(max_examples=8)
@given(tokens=st.integers(1, 14), rows=st.integers(1, 70), groups=st.integers(1, 20))
@example(tokens=13, rows=65, groups=19)
def test_linear_matches_float64_and_does_not_depend_on_the_batch(target, form, dtype, tokens, rows, groups):
    columns = (7 * groups if block_of(form) < 64 else groups) * block_of(form)  # up to several sections
    weight, values = random_weight(rows, form, dtype, rows + 7, columns, factor=0.25)
    x = normal(tokens, tokens, columns)
    products = CpuProducts(dtype, ALL_TARGETS[target], rounds=dtype != mx.float32)
    got = products.linear(x, (weight,))
    assert mx.array_equal(products.linear(x[-3:], (weight,)), got[-3:])
    is_exact = dtype == mx.float32 or form == MXFP8 or (form == DENSE and dtype == mx.float16) or target == "sse2"
    typical = np.sqrt((wide(x) ** 2 @ values.T**2).sum())  # a few results can all be small by chance
    assert np.linalg.norm(wide(got) - wide(x) @ values.T) <= typical * (EXACT if is_exact else ROUNDED)
    if got.size >= 16 or not isinstance(form, Planes):
        assert relative_error(got, wide(x) @ values.T) < (EXACT if is_exact else ROUNDED)


@pytest.mark.parametrize("target", [name for name in ("host", "avx2") if name in TARGETS])
@pytest.mark.parametrize("form", [Q5, Q8, NVFP4, Q3_K, Q4_K, Q6_K, IQ4_XS], ids=str)
def test_rounding_the_activations_is_the_only_error(form, target):
    weight, values = random_weight(0, form, mx.float16, 40, 768)
    x = np.random.default_rng(0).integers(-127, 128, (7, 768)).astype(np.float32)
    x[:, ::16], x[0] = 127, 127
    got = CpuProducts(mx.float16, TARGETS[target], rounds=True).linear(mx.array(x), (weight,))
    assert relative_error(got, x @ values.T) < EXACT


@pytest.mark.skipif("avx2" not in TARGETS, reason="needs AVX2")
@pytest.mark.parametrize("form", [Q4, Q5, Q8, Q6_K, IQ4_XS], ids=str)
def test_the_largest_codes_do_not_overflow_16_bits(form):
    weight, _ = random_weight(0, form, mx.float16, 8, 256)
    weight, x = replace(weight, codes=mx.full(weight.codes.shape, 2**32 - 1, mx.uint32)), mx.ones((1, 256))
    got = CpuProducts(mx.float16, TARGETS["avx2"], rounds=True).linear(x, (weight,))
    assert relative_error(got, wide(form.decode(weight.arrays)).sum(axis=1)[None]) < 1e-5


def test_a_token_has_the_same_bits_in_any_batch():
    products, (weight, _) = CpuProducts(mx.float16, rounds=True), random_weight(0, Q4, mx.float16, 100, 4640)
    x = normal(1, 401, 4640)
    whole = wide(products.linear(x, (weight,)))
    for count in range(1, 11):
        np.testing.assert_array_equal(wide(products.linear(x[-count:], (weight,))), whole[-count:])


def test_fused_forms_lie_side_by_side_with_their_bias():
    pairs = [random_weight(i, form, mx.float32, 8 + 20 * i, 64) for i, form in enumerate([Q4, DENSE, Q8])]
    weights, values = zip(*pairs, strict=True)
    x, bias, products = normal(0, 64, 5).T, normal(1, 84), CpuProducts(mx.float32)
    want = wide(x) @ np.concatenate(values).T + wide(bias)
    assert relative_error(products.linear(x, weights, bias), want) < EXACT


@pytest.mark.parametrize(("form", "dtype"), [(Q4, mx.float16), (NVFP4, mx.float16), (DENSE, mx.bfloat16)], ids=str)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_its_token_only(form, dtype, poison):
    weight, _ = random_weight(0, form, dtype, 33, 96)
    x = np.array(normal(0, 3, 96))
    x[1, 70], x[2] = poison, 0
    got = np.array(CpuProducts(dtype, rounds=True).linear(mx.array(x), (weight,)))
    assert np.isfinite(got[0]).all() and not np.isfinite(got[1]).any() and not got[2].any()


def test_activations_of_the_wrong_width_or_type_are_refused():
    products, (weight, _) = CpuProducts(mx.float16), random_weight(0, Q4, mx.float16, 8, 64)
    with pytest.raises(ValueError, match="64 columns"):
        products.linear(normal(0, 1, 128), (weight,))
    with pytest.raises(TypeError):
        products.linear(normal(0, 1, 64).astype(mx.float16), (weight,))


@given(tokens=st.integers(1, 9), heads=st.integers(1, 5), rows=st.integers(1, 40))
def test_per_head(tokens, heads, rows):
    weight, values = random_weight(0, Q4, mx.float32, heads, rows, 96)
    x = normal(1, tokens, heads, 128)[..., :96]
    assert (
        relative_error(CpuProducts(mx.float32).per_head(x, weight), np.einsum("thi,hoi->tho", wide(x), values)) < EXACT
    )


@pytest.mark.parametrize("form", [DENSE, Q5, Q8, NVFP4, MXFP8, Q3_K, Q4_K, PLANES["IQ4_NL"]], ids=str)
def test_lookup(form):
    table, values = random_weight(0, form, mx.float16, 9, 3 * block_of(form), factor=2.0)
    ids = [8, 0, 3, 3]
    assert relative_error(CpuProducts(mx.float16).lookup(table, mx.array(ids)), values[ids]) < EXACT


@pytest.mark.parametrize("token", [-1, 9])
def test_lookup_refuses_a_row_that_is_not_there(token):
    with pytest.raises(IndexError):
        CpuProducts(mx.float16).lookup(random_weight(0, Q4, mx.float16, 9, 32)[0], mx.array([token]))
