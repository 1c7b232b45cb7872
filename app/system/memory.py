"""How much memory there is, and refusing what would not fit before it is allocated."""

import resource
import sys
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from mlx_run.archs.ops.devices import on_gpu
from mlx_run.errors import MemoryLimitError

SHORT_CHAT_TOKENS = 2048
"""A model fits if its weights and the cache of this many tokens do."""

# Left to macOS when we advise raising the GPU's limit.
SYSTEM_RESERVE = 4 << 30
_FORCE = "--force tries anyway."


def needed_bytes(weight_bytes: int, cache_bytes: Callable[[int], int], context: int) -> int:
    return weight_bytes + cache_bytes(min(context, SHORT_CHAT_TOKENS))


def memory_limit() -> int:
    """A Mac's GPU working set, past which it can panic; elsewhere, the memory that is available now."""
    if on_gpu():
        return int(mx.device_info()["max_recommended_working_set_size"])
    import psutil

    return psutil.virtual_memory().available


def headroom() -> int:
    """How much more may be allocated."""
    return max(0, memory_limit() - (mx.get_active_memory() if on_gpu() else 0))


def peak_memory() -> int:
    if on_gpu():
        return mx.get_peak_memory()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def format_bytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 999.5e6 else f"{count / 1e6:.0f} MB"


def wire() -> None:
    """Keep what MLX allocates from now on from being paged out. The limit is a cap, and reserves nothing."""
    if on_gpu():
        mx.set_wired_limit(memory_limit())


def check_model_fits(name: str, needed: int, needed_at: Callable[[int], int]) -> None:
    """`needed_at` gives the need if the model were quantised to so many bits."""
    if needed <= (room := headroom()):
        return
    ways = []
    if on_gpu():
        megabytes = -(-(needed + mx.get_active_memory()) // 2**30) * 1024 + 1024
        if (megabytes << 20) + SYSTEM_RESERVE <= int(mx.device_info()["memory_size"]):
            ways.append(f"raise the GPU's limit with `sudo sysctl iogpu.wired_limit_mb={megabytes}`")
    if bits := next((bits for bits in (8, 6, 5, 4, 3) if needed_at(bits) <= room), None):
        ways.append(
            f"quantise it as it loads with -q {bits} ({format_bytes(needed_at(bits))}, at some cost in quality)"
        )
    ways.append(f"choose a model under {format_bytes(room)}")
    raise MemoryLimitError(f"{name} needs {format_bytes(needed)}, but {_room(room)}: {', or '.join(ways)}. {_FORCE}")


@dataclass(frozen=True)
class Budget:
    """A loaded model's use of memory, and how much more there is for its caches."""

    weight_bytes: int
    position_bytes: int
    headroom: Callable[[], int]
    force: bool

    def check_cache_fits(self, length: int, more: int) -> None:
        if self.force or more <= (room := self.headroom()):
            return
        fitting = max(0, length - (more - room) // max(self.position_bytes, 1))
        raise MemoryLimitError(
            f"The cache for {length:,} tokens needs {format_bytes(more)} more, but {_room(room)}: "
            f"about {fitting:,} tokens would fit, or choose a smaller model. {_FORCE}"
        )


def _room(room: int) -> str:
    return f"the GPU's working set has {format_bytes(room)} free" if on_gpu() else f"{format_bytes(room)} is available"
