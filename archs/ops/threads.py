"""Letting a thread that has run compiled functions end safely.

MLX keeps their recordings for each thread, and frees them after Python has let the thread be joined. It needs the GIL
for that, and asking for it while the interpreter exits aborts the process.
"""

import threading

import mlx.core as mx

_own = threading.local()


class _Farewell:
    """Goes with its thread's locals, which is just before the thread can be joined."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    # Bound early, since a module's names may be gone at exit. Then, and after a fork, another thread frees this.
    def __del__(self, current=threading.get_ident, clear=mx.clear_streams) -> None:  # type: ignore[no-untyped-def]
        if current() == self._thread:
            clear()


def tidy_at_thread_end() -> None:
    if not hasattr(_own, "farewell"):
        _own.farewell = None if threading.current_thread() is threading.main_thread() else _Farewell()
