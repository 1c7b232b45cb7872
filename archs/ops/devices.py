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


def emulates_bfloat16() -> bool:
    """M1 and M2 do, so float16 is faster there."""
    return on_gpu() and str(mx.device_info()["architecture"]).startswith(("applegpu_g13", "applegpu_g14"))


def choose_dtype(name: str | None, fits_float16: bool = False) -> mx.Dtype:
    """By default a 16-bit type. `fits_float16` says that the model's activations are not known to overflow it.

    The CPU kernels keep theirs in float32.
    """
    if name is None:
        return mx.float16 if uses_cpu_kernels() or (fits_float16 and emulates_bfloat16()) else mx.bfloat16
    if name not in DTYPES:
        raise InputError(f"Unknown dtype {name!r}; choose from {', '.join(DTYPES)}.")
    return DTYPES[name]


def choose_ops(dtype: str | None = None, fits_float16: bool = False, may_race: bool = True) -> "Ops":
    """Without `may_race`, planning a model times no kernel, and goes by what earlier loads found."""
    chosen = choose_dtype(dtype, fits_float16)
    if on_gpu():  # from the M5 on, MLX would multiply float32 in 19 bits, a router's logits included
        os.environ.setdefault("MLX_ENABLE_TF32", "0")
    if uses_cpu_kernels():
        from mlx_run.archs.ops.cpu.ops import CpuOps

        # Rounded activations keep about 8 bits, as bfloat16 does: fewer than a user who names another type asks for.
        return CpuOps(chosen, rounds=dtype in (None, "bfloat16"))
    if uses_metal_kernels():
        from mlx_run.archs.ops.metal.ops import MetalOps

        ops = MetalOps(chosen)
        ops.may_race = may_race
        return ops
    from mlx_run.archs.ops.plain import Ops

    return Ops(chosen)
