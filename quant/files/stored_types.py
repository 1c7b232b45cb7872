"""The types in which files store tensors."""

from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from mlx_run.quant.forms import DENSE, MXFP4, Affine, Form
from mlx_run.quant.planes import PLANES, Planes


@dataclass(frozen=True)
class StoredType:
    """Blocks of `block` weights in `size` bytes."""

    name: str
    block: int
    size: int
    form: Form | None
    """The one that MLX's own kernels multiply. None for a type that cannot be a weight."""
    scale_type: "StoredType | None" = None
    """Set if the tensor is laid out as MLX quantises. A row is then its codes, its scales and any biases, in turn."""

    def __str__(self) -> str:
        return self.name

    @property
    def planes(self) -> Planes | None:
        return PLANES.get(self.name)


def _in_planes(name: str, size: int) -> StoredType:
    return StoredType(name, PLANES[name].block, size, PLANES[name].wider)


F32, F16, BF16 = StoredType("F32", 1, 4, DENSE), StoredType("F16", 1, 2, DENSE), StoredType("BF16", 1, 2, DENSE)
DTYPES = {F32: mx.float32, F16: mx.float16, BF16: mx.bfloat16}
FP8 = StoredType("FP8", 1, 4, Affine(8, 64))
"""Read as float32, with its scales applied."""
# Ollama's first gpt-oss files reuse a retired number for it. Byte j of the codes holds weights 2j and 2j + 1.
MXFP4_IN_ORDER = StoredType("MXFP4 (Ollama)", 32, 17, MXFP4)

# These are listed because importing the gguf package would delay the first token.
COMMON_GGML_TYPES = {
    0: F32,
    1: F16,
    2: StoredType("Q4_0", 32, 18, Affine(4, 32)),
    3: StoredType("Q4_1", 32, 20, Affine(4, 32)),
    4: MXFP4_IN_ORDER,
    6: StoredType("Q5_0", 32, 22, Affine(5, 32)),
    7: StoredType("Q5_1", 32, 24, Affine(5, 32)),
    8: StoredType("Q8_0", 32, 34, Affine(8, 32)),
    10: _in_planes("Q2_K", 84),
    11: _in_planes("Q3_K", 110),
    12: _in_planes("Q4_K", 144),
    13: _in_planes("Q5_K", 176),
    14: _in_planes("Q6_K", 210),
    16: _in_planes("IQ2_XXS", 66),
    17: _in_planes("IQ2_XS", 74),
    18: _in_planes("IQ3_XXS", 98),
    19: _in_planes("IQ1_S", 50),
    20: _in_planes("IQ4_NL", 18),
    21: _in_planes("IQ3_S", 110),
    22: _in_planes("IQ2_S", 82),
    23: _in_planes("IQ4_XS", 136),
    29: _in_planes("IQ1_M", 56),
    30: BF16,
    39: StoredType("MXFP4", 32, 17, MXFP4),
}


@cache
def ggml_stored_type(type_id: int) -> StoredType | None:
    return COMMON_GGML_TYPES.get(type_id) or _rare_type(type_id)


def _rare_type(type_id: int) -> StoredType | None:
    import gguf
    import numpy as np

    if type_id not in set(gguf.GGMLQuantizationType):
        return None
    ggml_type = gguf.GGMLQuantizationType(type_id)
    block, size = gguf.GGML_QUANT_SIZES[ggml_type]
    try:
        gguf.dequantize(np.zeros(size, np.uint8), ggml_type)
    except NotImplementedError:
        return StoredType(ggml_type.name, block, size, None)
    # Two bits more than the file has keep the added error under a tenth of its own.
    bits = next((bits for bits in (4, 5, 6) if bits >= size * 8 // block + 2), 8)
    return StoredType(ggml_type.name, block, size, Affine(bits, 64))
