"""Products on a Mac's GPU: MLX's own for its forms."""

import os
from typing import Any

import mlx.core as mx

from mlx_run.quant.metal.kernel import Kernel
from mlx_run.quant.products import Products


class MetalProducts(Products):
    def __init__(self, dtype: mx.Dtype) -> None:
        super().__init__(dtype)
        if dtype == mx.float32:
            os.environ.setdefault("MLX_ENABLE_TF32", "0")  # from the M5 on, MLX would multiply in 19 bits

    @property
    def kernels(self) -> dict[str, Kernel[Any]]:
        return {kernel.name: kernel for kernel in vars(self).values() if isinstance(kernel, Kernel)}
