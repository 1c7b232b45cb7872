"""Giving back the buffers that MLX keeps for reuse."""

import threading

import mlx.core as mx

python_in_stream = threading.Lock()
"""Held while one of MLX's threads may need the GIL. On a CPU, `mx.clear_cache` waits for them all, and holds it."""


def clear_cache() -> None:
    with python_in_stream:
        mx.clear_cache()
