"""How blocks of each stored type become each MLX form: by moving the codes wherever MLX can hold them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_run.quant.files.decoders import DECODERS, Array, decode, split_mlx_blocks, widen
from mlx_run.quant.files.stored_types import StoredType
from mlx_run.quant.forms import DENSE, NVFP4, Affine, Form
from mlx_run.quant.repack import encoders

_SAME_CODES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K")


@dataclass(frozen=True)
class Repacking:
    """A `Recipe`. Scales, or dense values, come out as `number_type`; Q3_K's scales are multiplied by `lift`."""

    type: StoredType
    form: Form
    number_type: StoredType
    lift: float = 1.0

    def unit(self, columns: int) -> int:
        """How many weights of a row make one block of this recipe."""
        return max(self.type.block, self.form.group or math.gcd(columns, 64))

    @property
    def is_plain_numpy(self) -> bool:
        """Otherwise it calls the gguf package or looks codes up, and `quant.cpu.tracing` cannot compile it."""
        if self.type.scale_type and self.type.form:
            return isinstance(self.type.form, Affine) or self.form == self.type.form
        return self.type.name in DECODERS or self.type.block == 1

    def __call__(self, blocks: Array) -> Sequence[Array]:
        stored, form = self.type, self.form
        if form == DENSE:
            return [blocks if stored == self.number_type else encoders.narrow(decode(blocks, stored), self.number_type)]
        if stored.scale_type and form == stored.form:
            codes, scaling = split_mlx_blocks(blocks, stored)
            if not isinstance(form, Affine):
                return [codes, scaling]
            scaling = widen(scaling, stored.scale_type)
            return [codes, *(encoders.narrow(scaling[:, i : i + 1], self.number_type) for i in range(2))]
        if form == NVFP4:
            return encoders.nvfp4_from_q3_k(DECODERS[stored.name](blocks), self.lift)
        if stored.name in _SAME_CODES and form == stored.form:
            groups = DECODERS[stored.name](blocks)
        else:
            groups = encoders.quantise(decode(blocks, stored), form, self.number_type)
        return encoders.affine(groups, form.bits, self.number_type)


def q3_k_lift(largest_unit: float, typical_unit: float) -> float:
    """The smallest power of two that brings Q3_K's scales into e4m3's normal range, and none beyond it.

    The product is this much too large until it is divided, so more would risk float16's range for nothing.
    """
    if not 0 < typical_unit <= largest_unit < np.inf:
        return 1.0
    enough = math.ceil(math.log2(encoders.E4M3_MIN_NORMAL / (4 * typical_unit)))
    most = math.floor(math.log2(encoders.E4M3_MAX / (32 * largest_unit)))
    return 2.0 ** min(max(enough, 0), most)
