"""Messages round MLX's ring, each from a rank to the next."""

import json
import struct
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlx_run.errors import Error

Message = dict[str, Any]

FIRST_FRAME = 17 << 10
"""A receiver must know the size beforehand. This holds a whole decoding step, up to a width of 4,096."""
_SIZES = struct.Struct("<QQ")


class RankLostError(Error):
    """Another rank has gone."""


class Link:
    def __init__(self) -> None:
        try:
            self._group = mx.distributed.init(backend="ring")
        except (RuntimeError, ValueError) as error:
            raise Error(f"Cannot reach the other ranks ({error}); check the hosts given to mlx.launch.") from None
        self.rank, self.size = self._group.rank(), self._group.size()
        self._next, self._previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        self.lost: RankLostError | None = None
        self._busy, self._received_at = [0.0] * self.size, time.perf_counter()
        self._waits: dict[int, deque[float]] = defaultdict(lambda: deque([0.0], maxlen=3))

    def gather(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers, once all have called this."""
        with self._watched():
            gathered = mx.distributed.all_gather(mx.array([numbers], mx.int64), group=self._group, stream=mx.cpu)
            mx.eval(gathered)  # only this reports a lost peer; reading the array would give what memory held
        return cast(list[list[int]], gathered.tolist())

    def send(self, message: Message, stream: mx.array | None = None) -> None:
        """`stream` is float32 [tokens, hidden]."""
        self._busy[self.rank] = time.perf_counter() - self._received_at
        text = json.dumps(message | {"shape": stream is not None and stream.shape, "busy": self._busy}).encode()
        body = text + (b"" if stream is None else np.asarray(stream).tobytes())
        whole = np.frombuffer((_SIZES.pack(len(text), len(body)) + body).ljust(FIRST_FRAME), np.uint8)
        with self._watched():
            for frame in (whole[:FIRST_FRAME], whole[FIRST_FRAME:]):
                if frame.size:
                    mx.eval(mx.distributed.send(mx.array(frame), self._next, group=self._group, stream=mx.cpu))

    def receive(self, like: int | None = None) -> tuple[Message, mx.array | None]:
        """MLX waits by spinning, so first sleep for as long as the others worked in the last waits `like` this one.

        The waits' own lengths would not do: each rank's oversleeping would lengthen the other's.
        """
        if like is not None:
            time.sleep(min(*self._waits[like], 1))
        with self._watched():
            whole = self._receive(FIRST_FRAME)
            text_size, size = _SIZES.unpack_from(whole)
            if (rest := _SIZES.size + size - FIRST_FRAME) > 0:
                whole += self._receive(rest)
        message = json.loads(whole[_SIZES.size : _SIZES.size + text_size])
        shape, self._busy, self._received_at = message.pop("shape"), message.pop("busy"), time.perf_counter()
        if like is not None:
            self._waits[like].append(sum(self._busy) - self._busy[self.rank])
        numbers = np.frombuffer(whole[_SIZES.size + text_size : _SIZES.size + size], np.float32)
        return message, mx.array(numbers.reshape(shape)) if shape else None

    def _receive(self, size: int) -> bytes:
        data = mx.distributed.recv((size,), mx.uint8, self._previous, group=self._group, stream=mx.cpu)
        mx.eval(data)
        return np.asarray(data).tobytes()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        if self.lost:  # MLX would wait for ever on a socket that has failed
            raise self.lost
        # Set until the transfer is whole, since Ctrl-C in the middle of one leaves the link useless too.
        self.lost = RankLostError(f"Rank {self.rank} lost its link: another rank has ended. Launch them all again.")
        try:
            yield
        except RuntimeError:
            raise self.lost from None
        self.lost = None
