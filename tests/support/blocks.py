"""Random tensors of any GGUF type, with what the gguf package makes of them."""

from dataclasses import dataclass

import gguf
import numpy as np

from mlx_run.quant.files.matrices import Matrix
from mlx_run.quant.files.stored_types import ggml_stored_type
from mlx_run.quant.files.tensors import Tensor

Type = gguf.GGMLQuantizationType
SCALE_OFFSETS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
SCALE_OFFSETS |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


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
