"""A network whose layers lie on several ranks. Rank 0 drives it like any other; the rest do as each message says."""

import atexit
import itertools
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx

from mlx_run.app.cluster.link import Link, RankLostError
from mlx_run.app.system import memory
from mlx_run.archs.decoder import Decoder, wanted_rows
from mlx_run.archs.layers.cache import LayerStates
from mlx_run.archs.network import Permit, Segment
from mlx_run.quant.buffers import clear_cache

NAP_SECONDS = 0.1
"""An idle rank 0 tells the others to sleep this long, over and over, which also shows that they are alive."""
GRACE_SECONDS = 1.0


class MirroredCache:
    """Rank 0's share of a cache. What is done to it is noted, for the other ranks to do to theirs."""

    rewinds = True

    def __init__(self, leader: "Leader", local: LayerStates) -> None:
        self.local, self.length_class, self.id, self._leader = local, local.length_class, next(leader.ids), leader
        leader.caches.add(self)
        weakref.finalize(self, leader.orders.append, ("free", self.id))

    @property
    def nbytes(self) -> int:
        return self.local.nbytes

    @property
    def snapshot_bytes(self) -> int:
        return self.local.snapshot_bytes

    @property
    def snapshots(self) -> list[int]:
        return self.local.snapshots

    def resumes_at(self, position: int) -> int:
        return self.local.resumes_at(position)

    def snapshot(self, position: int, permit: Permit) -> None:
        self.local.snapshot(position, permit)
        self._leader.orders.append(("snapshot", self.id, position))

    def forget(self, position: int) -> None:
        self.local.forget(position)
        self._leader.orders.append(("forget", self.id, position))

    def reserve(self, start: int, count: int, expected: int, permit: Permit) -> None:
        self.local.reserve(start, count, expected, permit)
        self._leader.orders.append(("reserve", self.id, start, count, expected))

    def copy(self, length: int, permit: Permit) -> "MirroredCache":
        twin = MirroredCache(self._leader, self.local.copy(length, permit))
        self._leader.orders.append(("copy", twin.id, self.id, length))
        return twin

    def arrays(self) -> Any:
        return self.local.arrays()


class Leader:
    """Rank 0: the embedding, the first layers and the head. `cache_room` is in bytes of its own share of caches."""

    predictor = None

    def __init__(self, link: Link, decoder: Decoder, cache_room: int) -> None:
        self.ops, self.vocab_size, self.context_length = decoder.ops, decoder.vocab_size, decoder.context_length
        self.ids, self.orders, self.caches = itertools.count(), deque[Any](), weakref.WeakSet[MirroredCache]()
        self._link, self._decoder, self._cache_room = link, decoder, cache_room
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._unanswered, self._last_pass = 0, time.monotonic()
        threading.Thread(target=self._idle, name="ring", daemon=True).start()
        atexit.register(self._close)

    def headroom(self) -> int:
        """How far rank 0's caches may grow before some rank's would not fit."""
        return max(0, min(memory.headroom(), self._cache_room - sum(cache.nbytes for cache in self.caches)))

    def length_class(self, length: int) -> int:
        return self._decoder.length_class(length)

    def new_cache(self, length_class: int) -> MirroredCache:
        cache = MirroredCache(self, self._decoder.new_cache(length_class))
        self.orders.append(("new", cache.id, length_class))
        return cache

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        caches = [cast(MirroredCache, segment.cache) for segment in segments]
        local = [replace(segment, cache=cache.local) for segment, cache in zip(segments, caches, strict=True)]
        shares = [
            (cache.id, each.start, each.count, each.wanted, each.drafted)
            for each, cache in zip(segments, caches, strict=True)
        ]
        with self._lock:
            stream = _through(self._decoder, self._decoder.embed(tokens, local), local, None)
            orders = [self.orders.popleft() for _ in range(len(self.orders))]
            self._send({"orders": orders, "segments": shares}, stream)
            # A chunk that wants no logits is not waited for, so the ranks read a long prompt side by side.
            wants_logits = any(segment.wanted for segment in segments)
            stream = self._answer(like=tokens.size if self._unanswered == 1 else None) if wants_logits else None
            self._last_pass = time.monotonic()
        return None if stream is None else self._decoder.unembed(stream)

    def _send(self, message: dict[str, Any], stream: mx.array | None = None) -> None:
        self._link.send(message, stream)
        self._unanswered += 1

    def _answer(self, like: int | None = None) -> mx.array | None:
        """Every message comes back round. This waits for them all, and gives what came with the last."""
        stream = None
        while self._unanswered:
            _, stream = self._link.receive(like)
            self._unanswered -= 1
        return stream

    def _idle(self) -> None:
        is_known = False
        try:
            while not self._closed.wait(NAP_SECONDS):
                with self._lock:
                    is_known = self._link.lost is not None
                    if time.monotonic() - self._last_pass > 2 * NAP_SECONDS and not self._closed.is_set():
                        self._answer()
                        self._send({"nap": NAP_SECONDS})
        except RankLostError as error:
            # A running reply raises this itself. Otherwise it is said at once, since the launcher is about to end us.
            if not (is_known and self._closed.wait(GRACE_SECONDS)):
                print(f"mlx-run: {error}", file=sys.stderr, flush=True)
            if not self._closed.wait(GRACE_SECONDS):  # a server would go on listening with no model behind it
                os._exit(1)

    def _close(self) -> None:
        self._closed.set()
        with self._lock, suppress(RankLostError):
            self._send({"end": True})
            self._answer()


def follow(link: Link, decoder: Decoder) -> None:
    """Run this rank's layers for rank 0 until it ends."""
    caches: dict[int, LayerStates] = {}
    like = None
    while True:
        message, stream = link.receive(like)
        like = None
        for order in message.get("orders", ()):
            _obey(order, caches, decoder)
        if stream is not None:
            segments = [Segment(caches[cache], *share) for cache, *share in message["segments"]]
            like = stream.shape[0] if all(segment.wanted == segment.count for segment in segments) else None
            stream = _through(decoder, stream, segments, wanted_rows(segments) if link.rank == link.size - 1 else None)
        link.send(message, stream)
        if message.get("end"):
            return
        time.sleep(message.get("nap", 0))


def _obey(order: list[Any], caches: dict[int, LayerStates], decoder: Decoder) -> None:
    def permit(more: int) -> None:
        clear_cache()  # rank 0 has already judged the memory

    match order:
        case ["new", cache, length_class]:
            caches[cache] = decoder.new_cache(length_class)
        case ["reserve", cache, start, count, expected]:
            caches[cache].reserve(start, count, expected, permit)
        case ["snapshot", cache, position]:
            caches[cache].snapshot(position, permit)
        case ["forget", cache, position]:
            caches[cache].forget(position)
        case ["copy", cache, source, length]:
            caches[cache] = caches[source].copy(length, permit)
        case ["free", cache]:
            del caches[cache]


def _through(decoder: Decoder, stream: mx.array, segments: list[Segment], rows: list[int] | None) -> mx.array | None:
    summed = decoder.transform(stream, segments, rows)
    mx.eval(summed, [segment.cache.arrays() for segment in segments])
    return summed
