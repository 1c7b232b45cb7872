"""Choosing the operations and the number type for this machine."""

import os
import sys
from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_run.errors import InputError

if TYPE_CHECKING:
    from mlx_run.archs.ops.plain import Ops

DTYPES = {"float32": mx.float32, "float16": mx.float16, "bfloat16": mx.bfloat16}


def on_gpu() -> bool:
    return mx.metal.is_available() and mx.default_device() == mx.gpu


def _allows_own_kernels() -> bool:
    choice = os.environ.get("MLX_RUN_KERNELS", "")
    if choice not in ("", "mlx"):
        raise InputError(f"MLX_RUN_KERNELS is {choice!r}; set it to mlx, or unset it.")
    return not choice


def uses_cpu_kernels() -> bool:
    return _allows_own_kernels() and sys.platform == "linux" and mx.default_device() == mx.cpu


def uses_metal_kernels() -> bool:
    return _allows_own_kernels() and on_gpu()


def dtype_name(dtype: mx.Dtype) -> str:
    return next(name for name, each in DTYPES.items() if each == dtype)


def choose_dtype(name: str | None) -> mx.Dtype:
    """By default, a 16-bit type in which activations cannot overflow: the CPU kernels keep theirs in float32."""
    if name is None:
        return mx.float16 if uses_cpu_kernels() else mx.bfloat16
    if name not in DTYPES:
        raise InputError(f"Unknown dtype {name!r}; choose from {', '.join(DTYPES)}.")
    return DTYPES[name]


def choose_ops(dtype: str | None = None) -> "Ops":
    if uses_cpu_kernels():
        from mlx_run.archs.ops.cpu.ops import CpuOps

        # Rounded activations keep about 8 bits, as bfloat16 does: fewer than a user who names another type asks for.
        return CpuOps(choose_dtype(dtype), rounds=dtype in (None, "bfloat16"))
    if uses_metal_kernels():
        from mlx_run.archs.ops.metal.ops import MetalOps

        return MetalOps(choose_dtype(dtype))
    from mlx_run.archs.ops.plain import Ops

    return Ops(choose_dtype(dtype))
