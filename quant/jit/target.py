"""The processor for which kernels are compiled."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True, eq=False)
class Target:
    triple: str
    cpu: str
    features: str
    """In LLVM's spelling: "+avx2,-avx512f"."""

    def has(self, *names: str) -> bool:
        return {f"+{name}" for name in names} <= set(self.features.split(","))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_avx512(self) -> bool:
        return self.has("avx512f", "avx512bw", "avx512vl")

    @property
    def lanes(self) -> int:
        """How many 32-bit numbers fill a vector register."""
        return 16 if self.has_avx512 else 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni" if self.has_avx512 else "avxvnni")


@cache
def host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell, on some Arm systems
        return Target(llvm.get_process_triple(), "generic", "")
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)
