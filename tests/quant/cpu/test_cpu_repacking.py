"""Compiled recipes against the same recipes in NumPy."""

import mlx.core as mx
import numpy as np
import pytest
from support.cpu import TARGETS

from mlx_run.quant.cpu.products import COMPILE_RECIPES_FROM, CpuProducts
from mlx_run.quant.files.stored_types import BF16, COMMON_GGML_TYPES, F16, F32, StoredType, ggml_stored_type
from mlx_run.quant.forms import DENSE, MXFP4, MXFP8, NVFP4, Affine
from mlx_run.quant.repack.recipes import Repacking

TYPES = {stored.name: stored for stored in COMMON_GGML_TYPES.values()}
MLX_TYPES = [
    StoredType("3-bit", 64, 28, Affine(3, 64), BF16),
    StoredType("6-bit", 32, 32, Affine(6, 32), F32),
    *(StoredType(form.mode, form.group, form.group * form.bits // 8 + 1, form, F16) for form in (NVFP4, MXFP4, MXFP8)),
]
OWN_FORM = [Repacking(stored, stored.form, F16, 8.0) for stored in (*TYPES.values(), *MLX_TYPES, ggml_stored_type(20))]
OTHERS = [
    *(Repacking(TYPES[name], TYPES[name].form, number) for name in ("Q4_K", "Q6_K") for number in (BF16, F32)),
    *(Repacking(BF16, Affine(bits, 64), F16) for bits in (2, 3, 4, 5, 6, 8)),
    *(Repacking(stored, Affine(2, 64), F16) for stored in (TYPES["Q3_K"], TYPES["Q8_0"], *MLX_TYPES)),
    *(Repacking(stored, DENSE, F32) for stored in (TYPES["Q5_0"], *MLX_TYPES)),
]
CASES = [
    *(("host", recipe) for recipe in OWN_FORM + OTHERS),
    *(
        (name, Repacking(TYPES[stored], TYPES[stored].form, F16))
        for name in TARGETS
        for stored in ("Q5_0", "Q3_K", "Q6_K")
    ),
]


@pytest.mark.parametrize(("target", "recipe"), CASES, ids=[f"{t}-{r.type}-{r.form}-{r.number_type}" for t, r in CASES])
def test_a_compiled_recipe_gives_the_same_bytes(target, recipe):
    size = recipe.unit(2048) // recipe.type.block * recipe.type.size
    blocks = np.random.default_rng(size).integers(0, 256, (COMPILE_RECIPES_FROM // size + 1, size), np.uint8)
    # Without this bit in its last byte, a number of any type is finite and small.
    blocks[:, 1 - size % 2 :: 2] &= 0xBF
    with np.errstate(all="ignore"):
        want = [np.ascontiguousarray(result).view(np.uint8).ravel() for result in recipe(blocks)]
        got = [np.full_like(each, 0xAA) for each in want]
        CpuProducts(mx.float16, TARGETS[target]).repack(recipe, blocks, got)
    for pair in zip(got, want, strict=True):
        np.testing.assert_array_equal(*pair)
