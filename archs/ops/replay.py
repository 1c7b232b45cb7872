"""Replaying the graph of a piece of a model, so that a decoding step runs little Python.

A piece is a pure function of arrays, None and tuples of them, of which the first is an array [tokens, ...]. Whatever
else it reads, such as weights, is recorded as a constant.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import mlx.core as mx

Piece = TypeVar("Piece", bound=Callable[..., Any])

# Each count of tokens has a recording of its own. With more than these, the GPU's time hides Python's.
MOST_TOKENS = 32


class _Recordings(threading.local):
    """MLX files recordings by thread and by the function's address, and a dying function erases only one thread's.

    Any others would keep the weights alive, and be replayed for the next function at that address. So no function is
    shared between threads.
    """

    def __init__(self, piece: Callable[..., Any]) -> None:
        self.replay = mx.compile(partial(piece))


def replayed(piece: Piece) -> Piece:
    """The first call at each count of tokens runs as written: kernels check themselves then, and one-offs cost less."""
    recordings, met = _Recordings(piece), set()

    def call(x: mx.array, *more: Any) -> Any:
        tokens = len(x)
        if tokens in met:
            return recordings.replay(x, *more)
        if tokens <= MOST_TOKENS:
            met.add(tokens)
        return piece(x, *more)

    return cast(Piece, call)
