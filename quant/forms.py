"""The ways in which MLX can hold a matrix."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Form:
    """`mode` is "dense" or one of MLX's quantisation modes: "affine", "nvfp4", "mxfp4", "mxfp8"."""

    mode: str
    bits: int = 0
    group: int = 0

    def __str__(self) -> str:
        return f"{self.bits}-bit group {self.group}" if self.mode == "affine" else self.mode


DENSE = Form("dense")
NVFP4 = Form("nvfp4", 4, 16)
MXFP4 = Form("mxfp4", 4, 32)
MXFP8 = Form("mxfp8", 8, 32)
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
AFFINE_GROUPS = (32, 64, 128)
ALL_FORMS = (DENSE, NVFP4, MXFP4, MXFP8, *(Form("affine", b, g) for b in AFFINE_BITS for g in AFFINE_GROUPS))
