"""Replaying the graph of a piece of a model, so that a decoding step runs little Python.

A piece is a pure function of arrays, None and tuples of them, of which the first is an array [tokens, ...]. Whatever
else it reads, such as weights, is recorded as a constant.
"""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlx_run.archs.ops.threads import tidy_at_thread_end

Piece = TypeVar("Piece", bound=Callable[..., Any])

# Each count of tokens has a recording of its own. With more than these, the GPU's time hides Python's.
MOST_TOKENS = 32


def replayed(piece: Piece) -> Piece:
    """The first call at each count of tokens runs as written: kernels check themselves then, and one-offs cost less.

    MLX files recordings by thread and by the function's address, and a dying function erases only one thread's. Any
    others would keep the weights alive, and be replayed for the next function there. So threads share no function.
    """
    recordings: dict[tuple[int, int], Callable[..., Any]] = {}

    def call(*arguments: Any) -> Any:
        if recording := recordings.get(key := (get_ident(), len(arguments[0]))):
            return recording(*arguments)
        if key[1] <= MOST_TOKENS:
            recordings[key] = mx.compile(partial(record))
        return piece(*arguments)

    def record(*arguments: Any) -> Any:
        tidy_at_thread_end()
        return piece(*arguments)

    return cast(Piece, call)
