"""One pass over the weights: building it, sampling from it, and handing its tokens to the jobs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_run.app.engine.drafting.source import Draft
from mlx_run.app.engine.job import Job
from mlx_run.app.engine.prefixes import Reading
from mlx_run.app.engine.sampling import Picks, Rows, pick, scored
from mlx_run.archs.network import Network, Segment


@dataclass(eq=False)
class Turn:
    """A job's part in a pass."""

    job: Job
    reading: Reading
    segment: Segment
    inputs: list[int] | tuple[Picks, int]
    """Tokens, or the row of an earlier pass whose token the host has not seen yet."""
    draft: Draft | None = None
    is_prefill: bool = False
    samples: bool = True
    scores: bool = False
    """Whether it gives the prompt's log-probabilities, for which it has a pass to itself."""

    @property
    def guesses(self) -> list[int]:
        return self.draft.guesses[: self.draft.length] if self.draft else []


class Pass:
    """On a GPU nothing of it is computed until its `arrays` are evaluated."""

    def __init__(self, network: Network, turns: list[Turn]) -> None:
        self.turns, self._ops = turns, network.ops
        self._logits = network(_inputs(turns), [turn.segment for turn in turns])
        self._picks: Picks | None = None
        self._scores: Picks | None = None

    @property
    def arrays(self) -> list[object]:
        results = [each.arrays for each in (self._picks, self._scores) if each]
        return [self._logits, results, [turn.segment.cache.arrays() for turn in self.turns if not turn.samples]]

    def unread(self) -> dict[Job, tuple[Picks, int]]:
        """Where each job's token will be, in a pass without drafts."""
        jobs = [turn.job for turn in self.turns if turn.samples]
        return {job: (self._picks, row) for row, job in enumerate(jobs) if self._picks}

    def sample(self) -> None:
        """The jobs must have taken the tokens of earlier passes, on which penalties and constraints depend."""
        logits, self._logits, first = self._logits, None, self.turns[0]
        if logits is None:
            return
        if first.scores:
            start, count = first.segment.start + 1, first.segment.count
            if targets := first.job.tokens[start : start + count]:
                self._scores = scored(self._ops, logits[: len(targets)], targets, first.job.options.prompt_logprobs)
            logits = logits[count - 1 :]
        if replies := [_rows(turn) for turn in self.turns if turn.samples]:
            self._picks = pick(self._ops, logits, replies)

    def deliver(self) -> list[Job]:
        """Returns the jobs whose logits were not finite. Those have taken nothing."""
        mx.eval(self.arrays)
        tokens, peaks = (self._picks.tokens.tolist(), self._picks.peaks.tolist()) if self._picks else ([], [])
        broken, end = [], 0
        for turn in self.turns:
            job, rows = turn.job, range(end, end := end + turn.samples + len(turn.guesses))
            if job.ended:
                continue
            checked = peaks[rows.start : rows.stop] + (self._scores.peaks.tolist() if self._scores else [])
            if not all(map(math.isfinite, checked)):
                broken.append(job)
                continue
            with job.failing_alone():
                if turn.is_prefill:
                    self._deliver_reading(turn)
                for row, guess in zip(rows, [*turn.guesses, None], strict=False):
                    assert self._picks
                    job.accept(tokens[row], self._picks.logprob(row, tokens[row], job.options.logprobs))
                    if job.ended or tokens[row] != guess:
                        break
                    turn.reading.fed += 1
                    job.reply.stats.drafted_tokens += 1
        return broken

    def _deliver_reading(self, turn: Turn) -> None:
        job, start, end = turn.job, turn.segment.start, turn.segment.start + turn.segment.count
        if scores := self._scores:
            job.reply.prompt_logprobs[start:] = [
                scores.logprob(row, token, job.options.prompt_logprobs)[0]
                for row, token in enumerate(job.tokens[start + 1 : end + 1])
            ]
        job.options.progress("Reading the prompt", end, len(job.tokens))
        if end == job.limit:
            job.end("length")


def _rows(turn: Turn) -> Rows:
    job, guesses = turn.job, turn.guesses
    return Rows(job.sampler, turn.draft.allowed[: len(guesses) + 1] if turn.draft else job.allowed(()), guesses)


def _inputs(turns: Sequence[Turn]) -> mx.array:
    inputs = [turn.inputs for turn in turns]
    if all(isinstance(each, list) for each in inputs):
        return mx.array([token for each in inputs for token in each], mx.uint32)
    if isinstance(picks := inputs[0][0], Picks) and inputs == [(picks, row) for row in range(picks.tokens.size)]:
        return mx.asarray(picks.tokens)
    return mx.concatenate(
        [mx.array(each, mx.uint32) if isinstance(each, list) else each[0].tokens[each[1] :][:1] for each in inputs]
    )
