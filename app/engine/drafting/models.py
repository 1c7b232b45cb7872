"""Drafts from logits: those of the model's own multi-token head, or of a small model with the same vocabulary."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_run.app.engine.drafting.source import Draft, Kind, Source
from mlx_run.app.engine.job import Job
from mlx_run.app.engine.prefixes import PrefixCache, Reading
from mlx_run.app.engine.sampling import Rows, guess
from mlx_run.app.system.memory import Budget
from mlx_run.archs.network import Network, Predictor
from mlx_run.archs.ops.plain import Ops

CATCH_UP_CHUNK = 512
# So many unread tokens go along with the first guess.
_CARRIED = 4

# A head was trained for its first guess, and gets worse with each. A model's guesses are all alike.
_HEAD_GUESSES = [Kind(f"guess {min(depth, 3)}", 0.85) for depth in range(1, 6)]
_MODEL_GUESSES = [Kind("guess", 0.85)] * 11
_LEVELS = [Kind(f"sure by {level}", 0.15 + 0.085 * level) for level in range(10)]


class HeadSource(Source):
    cost, trusted_guesses = 0.12, 2

    def __init__(self, predictor: Predictor, ops: Ops, prefixes: PrefixCache) -> None:
        self._predictor, self._ops, self._prefixes = predictor, ops, prefixes
        self._hidden: dict[Job, mx.array | None] = {}

    def outlook(self, job: Job) -> Sequence[Kind]:
        return _HEAD_GUESSES

    def extend(self, drafts: Sequence[Draft]) -> None:
        rows = []
        for draft in drafts:
            job, reading = draft.job, draft.reading
            if not draft.guesses:
                self._prefixes.reserve(reading, 1 + len(draft.outlook), 0)
                self._hidden[job] = None
            token, position = mx.array((draft.guesses or job.tokens)[-1:], mx.uint32), reading.fed + len(draft.guesses)
            logits, self._hidden[job] = self._predictor(reading.cache, position, token, self._hidden[job])
            rows.append(logits)
        _add_guesses(self._ops, rows[0] if len(rows) == 1 else mx.concatenate(rows), drafts)

    def release(self, job: Job) -> None:
        self._hidden.pop(job, None)


class ModelSource(Source):
    """It has caches of its own, which follow a reply only while it drafts."""

    def __init__(self, network: Network, budget: Budget, cost: float) -> None:
        self._network, self.cost = network, cost
        self._prefixes = PrefixCache(network, budget)
        self._readings: dict[Job, Reading] = {}
        self._guesses_fed: dict[Job, list[int]] = {}

    def outlook(self, job: Job) -> Sequence[Kind]:
        return _MODEL_GUESSES[: max(0, self._network.context_length - len(job.tokens))]

    def backlog(self, job: Job) -> int:
        reading = self._reading(job)
        unread = len(job.tokens) - reading.fed
        return unread - 1 if unread > _CARRIED or reading.next_stop < len(job.tokens) else 0

    def catch_up(self, job: Job) -> None:
        reading = self._reading(job)
        count = min(CATCH_UP_CHUNK, min(reading.next_stop, len(job.tokens) - 1) - reading.fed)
        segment = self._prefixes.reserve(reading, count, 0)
        self._network(self._inputs(job.tokens[reading.fed : reading.fed + count]), [segment])
        self._prefixes.advance(reading, segment)
        mx.eval(reading.cache.arrays())

    def extend(self, drafts: Sequence[Draft]) -> None:
        tokens, segments = [], []
        for draft in drafts:
            reading, guessed = self._readings[draft.job], len(draft.guesses)
            new = draft.guesses[-1:] or draft.job.tokens[reading.fed :]
            segments.append(self._prefixes.reserve(reading, len(new), 1, min(guessed, 1), max(guessed - 1, 0)))
            tokens += new
        logits = self._network(self._inputs(tokens), segments)
        assert logits is not None
        for draft in drafts:
            self._readings[draft.job].fed, self._guesses_fed[draft.job] = len(draft.job.tokens), list(draft.guesses)
        size = drafts[0].job.sampler.vocab_size
        if missing := size - logits.shape[1]:  # models of one family pad their vocabulary differently
            logits = mx.pad(logits, [(0, 0), (0, max(missing, 0))], constant_values=-mx.inf)[:, :size]
        _add_guesses(self._network.ops, logits, drafts)

    def release(self, job: Job) -> None:
        self._guesses_fed.pop(job, None)
        if reading := self._readings.pop(job, None):
            self._prefixes.close(reading)

    def forget(self) -> None:
        self._prefixes.forget()

    def _reading(self, job: Job) -> Reading:
        """Advanced past those of its last guesses that have held."""
        reading = self._readings.get(job)
        if not reading or reading.cache.length_class != self._network.length_class(len(job.tokens)):
            self.release(job)
            reading = self._readings[job] = self._prefixes.open(job.tokens, job.forks)
        for guessed, token in zip(self._guesses_fed.pop(job, ()), job.tokens[reading.fed : -1], strict=False):
            if guessed != token:
                break
            reading.fed += 1
        return reading

    def _inputs(self, tokens: list[int]) -> mx.array:
        return mx.array([min(token, self._network.vocab_size - 1) for token in tokens], mx.uint32)


def _add_guesses(ops: Ops, logits: mx.array, drafts: Sequence[Draft]) -> None:
    """Sampled as the reply will be: with its penalties, its constraint and its noise."""
    rows = [Rows(draft.job.sampler, draft.allowed[-1:], draft.guesses) for draft in drafts]
    for draft, (token, clearness) in zip(drafts, guess(ops, logits, rows), strict=True):
        draft.guesses.append(token)
        draft.kinds.append(_LEVELS[min(int(clearness * len(_LEVELS)), len(_LEVELS) - 1) if clearness > 0 else 0])
