"""The types in which files store tensors, and the MLX form that each is repacked to."""

from dataclasses import dataclass
from functools import cache

from mlx_run.quant.forms import DENSE, NVFP4, Affine, Form


@dataclass(frozen=True)
class StoredType:
    """Blocks of `block` weights in `size` bytes. `form` is None for a type that cannot be a weight."""

    name: str
    block: int
    size: int
    form: Form | None
    scale_type: "StoredType | None" = None
    """Set if MLX did the quantising. A block is then one group: its codes, its scale and its bias."""

    def __str__(self) -> str:
        return self.name


F32, F16, BF16 = StoredType("F32", 1, 4, DENSE), StoredType("F16", 1, 2, DENSE), StoredType("BF16", 1, 2, DENSE)

# The common types are listed because importing the gguf package would delay the first token.
COMMON_GGML_TYPES = {
    0: F32,
    1: F16,
    2: StoredType("Q4_0", 32, 18, Affine(4, 32)),
    3: StoredType("Q4_1", 32, 20, Affine(4, 32)),
    6: StoredType("Q5_0", 32, 22, Affine(5, 32)),
    7: StoredType("Q5_1", 32, 24, Affine(5, 32)),
    8: StoredType("Q8_0", 32, 34, Affine(8, 32)),
    10: StoredType("Q2_K", 256, 84, Affine(4, 64)),
    11: StoredType("Q3_K", 256, 110, NVFP4),
    12: StoredType("Q4_K", 256, 144, Affine(4, 32)),
    13: StoredType("Q5_K", 256, 176, Affine(5, 32)),
    14: StoredType("Q6_K", 256, 210, Affine(8, 64)),
    30: BF16,
}


@cache
def ggml_stored_type(type_id: int) -> StoredType | None:
    return COMMON_GGML_TYPES.get(type_id) or _rare_ggml_stored_type(type_id)


def _rare_ggml_stored_type(type_id: int) -> StoredType | None:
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
