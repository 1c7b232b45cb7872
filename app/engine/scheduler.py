"""Running jobs: each pass over the weights serves all of them, and on a GPU the next is queued before this is read."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.app.engine.drafting import PassCosts
from mlx_run.app.engine.job import Job
from mlx_run.app.engine.prefixes import PrefixCache
from mlx_run.app.engine.sampling import Picks
from mlx_run.app.system import memory
from mlx_run.archs.network import Network, Segment
from mlx_run.errors import Error, NumericalError

PREFILL_CHUNK = 512
GPU_PREFILL_CHUNK = 1024
# While replies are running, a prompt gets this share of a chunk in each pass, so that they do not stall.
SHARED_CHUNK = 1 / 8
PREFIX_MEMORY_SHARE = 1 / 10
QUEUED_WEIGHT_BYTES = 2 << 30
CHEAP_COPY_BYTES = 16 << 20


@dataclass(eq=False)
class _Turn:
    """A job's part in a pass."""

    job: Job
    segment: Segment
    inputs: mx.array
    is_prefill: bool = False
    draft: Sequence[int] = ()
    unrecorded: mx.array | None = None
    allowed: NDArray[np.bool] | None = None
    picks: Picks | None = None


class Engine:
    """Any thread may call it; they take turns."""

    def __init__(self, network: Network, budget: memory.Budget) -> None:
        self.network, self.pass_costs = network, PassCosts()
        self.chunk = GPU_PREFILL_CHUNK if network.ops.lazy else PREFILL_CHUNK
        self._budget = budget
        self._prefixes = PrefixCache(int(budget.headroom() * PREFIX_MEMORY_SHARE))
        self._jobs: list[Job] = []
        self._in_flight: list[_Turn] = []
        self._lock = threading.RLock()
        self._clock = 0.0

    def submit(self, job: Job) -> None:
        with self._lock:
            if len(job.tokens) >= job.limit:
                job.end("length")
            else:
                self._jobs.append(job)

    def step(self) -> None:
        with self._lock:
            try:
                self._advance()
            except BaseException as error:
                # A pass that broke off leaves its caches half written.
                for job in self._jobs:
                    job.cache = None
                    job.end(*((None, error) if isinstance(error, Exception) else ("cancelled", None)))
                self._in_flight = []
                if not isinstance(error, Exception):
                    raise
            finally:
                self.retire()

    def retire(self) -> None:
        """Let go of the jobs that have ended or been cancelled."""
        with self._lock:
            for job in [job for job in self._jobs if job.ended or job.cancelled]:
                job.end("cancelled")
                self._jobs.remove(job)
                self._release_cache(job)
                if not self._jobs:
                    self._in_flight = []
                    mx.clear_cache()

    def forget(self) -> None:
        with self._lock:
            while self._prefixes.drop_oldest():
                pass

    def close(self) -> None:
        with self._lock:
            for job in self._jobs:
                job.cancelled = True
            self.retire()
            self.forget()

    def logits(self, ids: Sequence[int], first: int = 0) -> Iterator[mx.array]:
        """The logits at positions from `first` on, a chunk at a time, with no earlier cache."""
        cache = self.network.new_cache(self.network.length_class(len(ids)))
        for start in range(0, len(ids), self.chunk):
            chunk = list(ids[start : start + self.chunk])
            wanted = min(len(chunk), max(0, start + len(chunk) - first))
            with self._lock:
                cache.reserve(start, len(chunk), len(ids), partial(self._permit, len(ids)))
                logits = self.network(mx.array(chunk, mx.uint32), [Segment(cache, start, len(chunk), wanted)])
                mx.eval(logits, cache.arrays())
            if logits is not None:
                yield logits

    def _advance(self) -> None:
        self.retire()
        previous, self._in_flight = self._in_flight, []
        if not all(map(self._can_run_ahead, previous)):
            self._collect(previous)
            previous = []
        if not previous:
            self._clock = time.perf_counter()
        turns = self._build({turn.job: turn.picks.tokens for turn in previous if turn.picks})
        if self.network.ops.lazy:
            if self._would_copy_caches(previous):
                mx.eval(_results(previous))
            mx.async_eval(_results(turns))  # type: ignore[no-untyped-call]
            self._in_flight, turns = turns, previous
        self._collect(turns)

    def _would_copy_caches(self, running: list[_Turn]) -> bool:
        """Metal writes a cache in place only if no queued work reads it, and a small model's pass fits the queue."""
        cache_bytes = sum(turn.segment.cache.nbytes for turn in running)
        return self._budget.weight_bytes < QUEUED_WEIGHT_BYTES and cache_bytes > CHEAP_COPY_BYTES

    def _can_run_ahead(self, turn: _Turn) -> bool:
        """Whether the job's next pass can be planned without knowing this one's token."""
        job, cache = turn.job, turn.segment.cache
        if (
            turn.segment.wanted != 1
            or job.constraint
            or self.network.length_class(len(job.tokens) + 1) != cache.length_class
        ):
            return False
        return not self._draft(job)

    def _build(self, unread: dict[Job, mx.array]) -> list[_Turn]:
        turns = self._plan(unread)
        if not turns:
            return []
        inputs = turns[0].inputs if len(turns) == 1 else mx.concatenate([turn.inputs for turn in turns])
        logits, row = self.network(inputs, [turn.segment for turn in turns]), 0
        for turn in turns:
            job, segment = turn.job, turn.segment
            job.fed = segment.start + segment.count - len(turn.draft)
            if segment.wanted and logits is not None:
                own = logits if len(turns) == 1 else logits[row : row + segment.wanted]
                turn.picks = job.sampler.pick(
                    own, job.fed - job.reply.stats.prompt_tokens, turn.unrecorded, turn.allowed
                )
                row += segment.wanted
        return turns

    def _plan(self, unread: dict[Job, mx.array]) -> list[_Turn]:
        """A token or a draft for each running reply, then as much of the waiting prompts as fits, shortest first."""
        turns, budget = [], self.chunk
        for job in sorted(self._jobs, key=lambda job: len(job.tokens) - job.fed):
            if job.ended or not budget or (job in unread and len(job.tokens) + 1 >= job.limit):
                continue
            try:
                turn = self._turn(job, unread.get(job), budget)
                length = max(len(job.tokens), job.fed + 1)
                turn.segment.cache.reserve(job.fed, turn.segment.count, length, partial(self._permit, length))
                if job.constraint and turn.segment.wanted:
                    turn.allowed = job.constraint.allowed()
            except Error as error:
                job.end(None, error)
                continue
            turns.append(turn)
            budget = budget - turn.segment.count if turn.is_prefill else min(budget, int(self.chunk * SHARED_CHUNK))
        return turns

    def _turn(self, job: Job, unread: mx.array | None, budget: int) -> _Turn:
        if unread is not None:
            assert job.cache
            return _Turn(job, Segment(job.cache, job.fed, 1, 1), unread, unrecorded=unread)
        if job.cache is None or job.cache.length_class != self.network.length_class(len(job.tokens)):
            self._find_cache(job)
        assert job.cache
        waiting = len(job.tokens) - job.fed
        if waiting == 1 and job.reply.tokens:
            draft = self._draft(job)
            inputs = mx.array([job.tokens[-1], *draft], mx.uint32)
            segment = Segment(job.cache, job.fed, inputs.size, inputs.size, len(draft))
            return _Turn(job, segment, inputs, draft=draft, unrecorded=inputs[1:] if draft else None)
        job.options.progress("Reading the prompt", job.fed, len(job.tokens))
        count = min(waiting, budget)
        inputs = mx.array(job.tokens[job.fed : job.fed + count], mx.uint32)
        return _Turn(job, Segment(job.cache, job.fed, count, int(count == waiting)), inputs, is_prefill=True)

    def _draft(self, job: Job) -> list[int]:
        """Only for a reply that runs alone: several already share the cost of a pass."""
        if not (job.drafter and job.cache and job.cache.rewinds) or len(self._jobs) > 1:
            return []
        length = len(job.tokens)
        draft = job.drafter.propose(job.limit - length - 1)
        return draft if self.network.length_class(length + len(draft)) == job.cache.length_class else []

    def _collect(self, turns: list[_Turn]) -> None:
        if not turns:
            return
        mx.eval(_results(turns))
        seconds, self._clock = time.perf_counter() - self._clock, time.perf_counter()
        for turn in turns:
            job = turn.job
            if job.ended:
                continue
            if turn.is_prefill:
                job.options.progress("Reading the prompt", turn.segment.start + turn.segment.count, len(job.tokens))
            accepted = _accept(turn, turn.picks) if turn.picks else 0
            if job.drafter and (turn.is_prefill or len(turns) > 1):
                job.drafter.earn(seconds)
            elif job.drafter:
                job.drafter.settle(len(turn.draft), accepted, seconds)
        if self.network.ops.lazy and any(turn.is_prefill for turn in turns):
            mx.clear_cache()  # each chunk's buffers have sizes of their own, which MLX would keep

    def _find_cache(self, job: Job) -> None:
        """At the start, and if the reply grows into another length class, where every position must be read anew."""
        self._release_cache(job)
        length = len(job.tokens)
        length_class = self.network.length_class(length)
        found = self._prefixes.take(job.tokens, length_class, partial(self._permit, length))
        job.cache, job.fed = found or (self.network.new_cache(length_class), 0)
        if not job.reply.tokens:
            job.reply.stats.cached_tokens = job.fed

    def _release_cache(self, job: Job) -> None:
        if job.cache and not isinstance(job.error, NumericalError):
            self._prefixes.keep(job.tokens[: job.fed], job.cache)
        job.cache = None

    def _permit(self, length: int, more: int) -> None:
        mx.clear_cache()
        while more > self._budget.headroom() and self._prefixes.drop_oldest():
            mx.clear_cache()
        self._budget.check_cache_fits(length, more)


def _results(turns: list[_Turn]) -> list[mx.array]:
    return [array for turn in turns for array in (turn.picks.arrays if turn.picks else [turn.segment.cache.arrays()])]


def _accept(turn: _Turn, picks: Picks) -> int:
    """Take the sampled tokens for as long as the draft foresaw them, and return how many it did."""
    job, peaks = turn.job, cast(list[float], picks.peaks.tolist())
    for row, token in enumerate(cast(list[int], picks.tokens.tolist())):
        if not math.isfinite(peaks[row]):
            message = "The model's logits are not finite: try --dtype bfloat16 or float32, or download it again."
            job.end(None, NumericalError(message))
            break
        try:
            job.accept(token, picks.logprob(row, token))
        except Error as error:
            job.end(None, error)
        if job.ended or row == len(turn.draft) or token != turn.draft[row]:
            break
        job.fed += 1
        job.reply.stats.drafted_tokens += 1
    return row
