"""Messages round MLX's ring, each from a rank to the next."""

import json
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlx_run.quant.errors import Error

Message = dict[str, Any]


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
        self._waits: dict[int, deque[float]] = defaultdict(lambda: deque([0.0], maxlen=3))

    def gather(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's numbers, once all have called this."""
        with self._watched():
            gathered = mx.distributed.all_gather(mx.array([numbers], mx.int64), group=self._group, stream=mx.cpu)
            mx.eval(gathered)  # only this reports a lost peer; reading the array would give what memory held
        return cast(list[list[int]], gathered.tolist())

    def send(self, message: Message, stream: mx.array | None = None) -> None:
        """`stream` is float32 [tokens, hidden]."""
        text = json.dumps(message | {"shape": stream is not None and stream.shape}).encode()
        body = np.frombuffer(text + (b"" if stream is None else np.asarray(stream).tobytes()), np.uint8)
        with self._watched():
            for part in (np.array([len(text), body.size], np.int64).view(np.uint8), body):
                mx.eval(mx.distributed.send(mx.array(part), self._next, group=self._group, stream=mx.cpu))

    def receive(self, like: int | None = None) -> tuple[Message, mx.array | None]:
        """MLX waits by spinning, so first sleep through most of what the last waits `like` this one took."""
        started = time.perf_counter()
        if like is not None:
            time.sleep(min(0.92 * min(self._waits[like]), 1))
        with self._watched():
            text_size, size = self._receive(16).view(np.int64).tolist()
            body = self._receive(size)
        if like is not None:
            self._waits[like].append(time.perf_counter() - started)
        message = json.loads(body[:text_size].tobytes())
        shape = message.pop("shape")
        return message, mx.array(body[text_size:].copy().view(np.float32).reshape(shape)) if shape else None

    def _receive(self, size: int) -> Any:
        data = mx.distributed.recv((size,), mx.uint8, self._previous, group=self._group, stream=mx.cpu)
        mx.eval(data)
        return np.asarray(data)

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
