"""Running jobs: each pass over the weights serves all of them, and on a GPU the next is queued before this is read."""

import gc
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import perf_counter

import mlx.core as mx

from mlx_run.app.engine.drafting.drafter import Drafter, Proposal
from mlx_run.app.engine.drafting.models import HeadSource
from mlx_run.app.engine.drafting.source import Draft, Source
from mlx_run.app.engine.drafting.text import TextSource
from mlx_run.app.engine.job import Job
from mlx_run.app.engine.passes import Pass, Turn
from mlx_run.app.engine.prefixes import PrefixCache, Reading
from mlx_run.app.engine.sampling import Picks
from mlx_run.app.system import memory
from mlx_run.archs.network import MAX_DRAFT, Network, Segment
from mlx_run.errors import Error, MemoryLimitError, NumericalError
from mlx_run.quant.buffers import clear_cache
from mlx_run.quant.metal.kernel import lacks_memory

PREFILL_CHUNK = 512
GPU_PREFILL_CHUNK = 1024
SCORED_CHUNK = 128
# While replies are running, a prompt gets this share of a chunk in each pass, so that they do not stall.
SHARED_CHUNK = 1 / 8
QUEUED_WEIGHT_BYTES = 2 << 30
CHEAP_COPY_BYTES = 16 << 20

_first_process: list[int] = []


def check_not_forked() -> None:
    """A forked child has none of MLX's threads, and would wait for them for ever."""
    _first_process[:] = _first_process or [os.getpid()]
    if _first_process != [os.getpid()]:
        raise Error(
            "MLX cannot run in a process that was forked after a model was loaded; "
            'use multiprocessing\'s "spawn" method, or fork before loading.'
        )


class _Runner:
    """A network and all that holds on to its weights."""

    def __init__(self, network: Network, budget: memory.Budget, draft_model: Source | None) -> None:
        self.network, self.prefixes = network, PrefixCache(network, budget)
        head = network.predictor and HeadSource(network.predictor, network.ops, self.prefixes)
        self.drafter = Drafter([source for source in (TextSource(), head, draft_model) if source])


class Engine:
    """Any thread may call it; they take turns. `widened` loads the network in a type that does not overflow."""

    def __init__(
        self,
        network: Network,
        budget: memory.Budget,
        draft_model: Source | None = None,
        widened: Callable[[], Network] | None = None,
    ) -> None:
        self.vocab_size, self.context_length = network.vocab_size, network.context_length
        self.takes_snapshots = network.new_cache(network.length_class(1)).snapshot_bytes > 0
        self.chunk = GPU_PREFILL_CHUNK if network.ops.lazy else PREFILL_CHUNK
        self._budget, self._draft_model, self._widened = budget, draft_model, widened
        self._loaded: _Runner | None = _Runner(network, budget, draft_model)
        self._arrivals: deque[Job] = deque()
        self._jobs: list[Job] = []
        self._readings: dict[Job, Reading] = {}
        self._in_flight: list[Pass] = []
        self._proposal: Proposal | None = None
        self._mutex = threading.RLock()
        self._clock = 0.0

    @property
    def network(self) -> Network:
        return self._runner.network

    @property
    def cache_bytes(self) -> int:
        return runner.prefixes.nbytes if (runner := self._loaded) else 0

    def submit(self, job: Job) -> None:
        """Does not wait for a pass that is running."""
        check_not_forked()
        self._arrivals.append(job)

    def step(self) -> None:
        with self._lock:
            try:
                self.retire()
                if self._jobs:
                    self._advance()
            except BaseException as error:
                if isinstance(error, Exception) and lacks_memory(error):
                    error = MemoryLimitError("Memory ran out: close other programs, or choose a smaller model.")
                    self.forget()
                # A pass that broke off leaves its caches half written.
                for job in self._jobs:
                    job.end(*((None, error) if isinstance(error, Exception) else ("cancelled", None)))
                self._drop_caches()
                if not isinstance(error, Exception):
                    raise
            finally:
                self.retire()

    def retire(self) -> None:
        """Let go of the jobs that have ended or been cancelled."""
        with self._lock:
            self._jobs += [self._arrivals.popleft() for _ in range(len(self._arrivals))]
            for job in [job for job in self._jobs if job.ended or job.cancelled]:
                job.end("cancelled")
                self._jobs.remove(job)
                is_sound = isinstance(job.error, Error | None) and not isinstance(job.error, NumericalError)
                self._release(job, keep=is_sound)
                if not self._jobs:
                    self._in_flight, self._proposal = [], None
                    clear_cache()

    def forget(self) -> None:
        with self._lock:
            if self._loaded:
                self._loaded.prefixes.forget()
                self._loaded.drafter.forget()

    def close(self) -> None:
        with self._lock:
            self.retire()
            for job in self._jobs:
                job.cancelled = True
            self.retire()
            self.forget()

    def logits(self, ids: Sequence[int], first: int = 0) -> Iterator[mx.array]:
        """The logits at positions from `first` on, a chunk at a time, with no earlier cache."""
        start, cache, was_narrow = 0, None, self._widened is not None
        while start < len(ids):
            with self._lock:
                if cache is None or was_narrow != (self._widened is not None):
                    start, cache = 0, self.network.new_cache(self.network.length_class(len(ids)))
                    was_narrow = self._widened is not None
                end = min(start + self.chunk, len(ids))
                segment = Segment(cache, start, end - start, max(0, end - max(start, first)))
                cache.reserve(start, segment.count, len(ids), partial(self._runner.prefixes.permit, len(ids)))
                logits = self.network(mx.array(list(ids[start:end]), mx.uint32), [segment])
                mx.eval(logits, cache.arrays())
                if was_narrow and logits is not None and not mx.isfinite(logits.max()).item():
                    self._unload()
                    cache = None
                    del segment  # its cache holds on to the old weights
                    continue
            start = end
            if logits is not None:
                first = end
                yield logits

    @property
    def _lock(self) -> threading.RLock:
        check_not_forked()
        return self._mutex

    @property
    def _runner(self) -> _Runner:
        if self._loaded is None:
            assert self._widened
            # There may not be room for both, and a pass that ran ahead holds the old weights until it ends.
            gc.collect()
            mx.synchronize()
            clear_cache()
            self._loaded, self._widened = _Runner(self._widened(), self._budget, self._draft_model), None
        return self._loaded

    def _unload(self) -> None:
        """The jobs keep their tokens, which the widened network will read again."""
        self._drop_caches()
        self._loaded = None

    def _drop_caches(self) -> None:
        self._in_flight, self._proposal = [], None
        for job in self._jobs:
            self._release(job, keep=False)
        if self._draft_model:
            self._draft_model.forget()

    def _advance(self) -> None:
        previous, self._in_flight = self._in_flight, []
        if previous and not self._can_run_ahead(previous):
            self._collect(previous)
            previous = []
            if not self._loaded:
                return
        if not previous:
            self._clock = perf_counter()
        passes = self._build({job: place for each in previous for job, place in each.unread().items()})
        if is_lazy := self.network.ops.lazy:
            if self._would_copy_caches():
                mx.eval([each.arrays for each in previous])
            if previous:  # the GPU has work while the host takes the tokens that sampling depends on
                mx.async_eval([each.arrays for each in passes])  # type: ignore[no-untyped-call]
                self._collect(previous)
                if not self._loaded:
                    return
        for each in passes:
            each.sample()
        if is_lazy:
            mx.async_eval([each.arrays for each in passes])  # type: ignore[no-untyped-call]
            self._in_flight = passes
        else:
            self._collect(passes)

    def _would_copy_caches(self) -> bool:
        """Metal writes a cache in place only if no queued work reads it, and a small model's pass fits the queue."""
        is_small = self._budget.weight_bytes < QUEUED_WEIGHT_BYTES
        return is_small and sum(reading.cache.nbytes for reading in self._readings.values()) > CHEAP_COPY_BYTES

    def _can_run_ahead(self, passes: list[Pass]) -> bool:
        """Whether the next passes can be planned without knowing the tokens of these."""
        turns = [turn for each in passes for turn in each.turns]
        keeps_class = all(self._is_in_class(turn.job, 1) for turn in turns if not turn.job.ended)
        return keeps_class and not self._proposal and all(turn.samples for turn in turns) and not self._choose_draft()

    def _build(self, unread: dict[Job, tuple[Picks, int]]) -> list[Pass]:
        """A token or a draft for each running reply, then as much of the waiting prompts as fits, shortest first."""
        for job in self._jobs:
            if not (job.ended or job in unread):
                with job.failing_alone():
                    self._open(job)
        self._proposal = proposal = None if unread else self._choose_draft()
        if proposal:
            self._runner.drafter.fill(proposal)
        drafts = {draft.job: draft for draft in proposal.drafts} if proposal else {}
        groups: dict[Job | None, list[Turn]] = {}
        budget = self.chunk
        for job in sorted(self._readings, key=lambda job: (max(self._unfed(job), 1), job.sampler.filters)):
            if job.ended or budget <= 0 or (job in unread and len(job.tokens) + 1 >= job.limit):
                continue
            with job.failing_alone():
                if job in unread or self._is_replying(job):
                    turn, budget = self._reply_turn(job, unread, drafts.get(job)), int(self.chunk * SHARED_CHUNK)
                else:
                    turn = self._prompt_turn(job, budget)
                    budget -= turn.segment.count
                groups.setdefault(job if turn.scores or self._must_repeat(job) else None, []).append(turn)
        passes = [Pass(self.network, turns) for turns in groups.values()]
        for turns in groups.values():
            for turn in turns:
                self._runner.prefixes.advance(turn.reading, turn.segment)
        return passes

    def _reply_turn(self, job: Job, unread: dict[Job, tuple[Picks, int]], draft: Draft | None) -> Turn:
        reading, guesses = self._readings[job], draft.guesses[: draft.length] if draft else []
        segment = self._runner.prefixes.reserve(reading, 1 + len(guesses), 1 + len(guesses), len(guesses))
        return Turn(job, reading, segment, unread.get(job) or [job.tokens[-1], *guesses], draft)

    def _prompt_turn(self, job: Job, budget: int) -> Turn:
        reading = self._readings[job]
        job.options.progress("Reading the prompt", reading.fed, len(job.tokens))
        end, scores = reading.next_stop, job.scores_prompt
        if not reading.is_repeatable:
            end = min(end, reading.fed + (SCORED_CHUNK if scores else budget))
        count, samples = end - reading.fed, len(job.tokens) == end < job.limit
        segment = self._runner.prefixes.reserve(reading, count, count if scores else int(samples))
        return Turn(job, reading, segment, job.tokens[reading.fed : end], None, True, samples, scores)

    def _open(self, job: Job) -> None:
        """Find it a cache: at the start, and again if the reply grows into another length class."""
        if job in self._readings and self._is_in_class(job, 0):
            return
        self._release(job, keep=True)
        prefixes, is_repeatable = self._runner.prefixes, self._must_repeat(job) and not job.scores_prompt
        if job.scores_prompt or not prefixes.is_worth_waiting(job.tokens, is_repeatable):
            self._readings[job] = prefixes.open(job.tokens, job.forks, is_repeatable, afresh=job.scores_prompt)
            if not job.reply.tokens:
                job.reply.stats.cached_tokens = self._readings[job].fed

    def _release(self, job: Job, keep: bool) -> None:
        if reading := self._readings.pop(job, None):
            self._runner.prefixes.close(reading, keep)
            self._runner.drafter.release(job)

    def _unfed(self, job: Job) -> int:
        return len(job.tokens) - self._readings[job].fed

    def _is_replying(self, job: Job) -> bool:
        return bool(job.reply.tokens) and job in self._readings and self._unfed(job) <= 1 and self._is_in_class(job, 0)

    def _is_in_class(self, job: Job, more: int) -> bool:
        return self.network.length_class(len(job.tokens) + more) == self._readings[job].cache.length_class

    def _must_repeat(self, job: Job) -> bool:
        """In 16 bits, a row's rounding shows what else was in its pass. So a seeded reply has passes of its own."""
        return job.options.seed is not None and self.network.ops.activation_dtype != mx.float32

    def _choose_draft(self) -> Proposal | None:
        jobs = [job for job in self._jobs if not job.ended]
        if not jobs or any(self._must_repeat(job) or not self._is_replying(job) for job in jobs):
            return None
        running = {}
        for job in jobs:
            reading, most = self._readings[job], min(job.limit - len(job.tokens) - 1, MAX_DRAFT)
            while most and not self._is_in_class(job, most):
                most //= 2
            running[job] = reading, most if job.options.draft and reading.cache.rewinds else 0
        is_timed = self.network.ops.groups_exactly or all(job.options.seed is None for job in jobs)
        return self._runner.drafter.choose(running, is_timed)

    def _collect(self, passes: list[Pass]) -> None:
        turns = [turn for each in passes for turn in each.turns]
        before = {turn.job: len(turn.job.tokens) for turn in turns}
        broken = [job for each in passes for job in each.deliver()]
        seconds, self._clock = perf_counter() - self._clock, perf_counter()
        proposal, self._proposal, is_lazy = self._proposal, None, self.network.ops.lazy
        if broken and self._widened:
            self._unload()
        elif broken:
            message = "The model's logits are not finite: try --dtype bfloat16 or float32, or download it again."
            for job in broken:
                job.end(None, NumericalError(message))
        elif any(turn.is_prefill for turn in turns):
            if is_lazy:
                clear_cache()  # each chunk's buffers have sizes of their own, which MLX would keep
        # On a GPU, drafts must beat plain passes that run ahead.
        elif turns and (proposal or not is_lazy or isinstance(turns[0].inputs, tuple)):
            self._runner.drafter.settle(
                proposal, {job: len(job.tokens) - count for job, count in before.items()}, seconds
            )
