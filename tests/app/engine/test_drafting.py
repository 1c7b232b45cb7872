"""The drafter against a simulated clock."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.engine.drafting import drafter
from mlx_run.app.engine.drafting.source import Kind, Source
from mlx_run.app.engine.drafting.text import TextSource

COSTS = {"cheap": lambda n: 0.05 * n, "steep": lambda n: 0.8 * n, "step": lambda n: 2.3 * (n > 1) + 0.2 * (n > 0)}


class Clock:
    now = 0.0


class FakeJob:
    def __init__(self, prompt, truth):
        self.tokens, self.truth, self.reply = list(prompt), prompt + truth, SimpleNamespace(tokens=[])

    def allowed(self, guesses):
        return [None] * (len(guesses) + 1)


class Guesser(Source):
    """Each guess takes `time`, and holds with the given chance. It is always sure."""

    cost = 0.12

    def __init__(self, chance, time):
        self._chance, self._time, self._random = chance, time, np.random.default_rng(0)

    def outlook(self, job):
        return [Kind("next", 0.85)] * 5

    def extend(self, drafts):
        for draft in drafts:
            right = draft.job.truth[len(draft.job.tokens) + len(draft.guesses)]
            draft.guesses.append(right if self._random.random() < self._chance(draft.job) else -1)
            draft.kinds.append(Kind("sure", 0.9))
            Clock.now += self._time

    def release(self, job):
        pass


def time_taken(prompt, reply, extra, *sources):
    """In plain passes."""
    job, judge, Clock.now = FakeJob(prompt, reply), drafter.Drafter([TextSource(), *sources]), 0.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafter, "perf_counter", lambda: Clock.now)
        while left := job.truth[len(job.tokens) :]:
            started, checked = Clock.now, []
            if proposal := judge.choose({job: (None, len(left) - 1)}, True):
                judge.fill(proposal)
                checked = [token for draft in proposal.drafts for token in draft.guesses[: draft.length]]
            given = 1 + next((i for i, token in enumerate(checked) if token != left[i]), len(checked))
            job.tokens += left[:given]
            Clock.now += 1 + extra(len(checked))
            judge.settle(proposal, {job: given}, Clock.now - started)
    return Clock.now


@given(st.integers(0, 1000), st.sampled_from([2, 3, 10, 100]), st.sampled_from(list(COSTS)))
def test_drafts_that_miss_cost_at_most_three_per_cent(seed, vocabulary, cost):
    text = np.random.default_rng(seed).integers(0, vocabulary, 700).tolist()
    assert time_taken(text[:400], text[400:], COSTS[cost]) <= 1.03 * 300


@pytest.mark.parametrize("cost, speedup", [("cheap", 5), ("step", 2)])
def test_copying_with_small_changes_is_much_faster(cost, speedup):
    source = np.random.default_rng(0).integers(0, 5000, 600).tolist()
    edited = [*source[:200], 1, 2, *source[203:400], 3, *source[400:]]
    assert time_taken(source, edited, COSTS[cost]) < len(edited) / speedup


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("chance, time", [(0, 0.02), (0, 0.15), (0, 0.6), (0.9, 1.5)])
@pytest.mark.parametrize("length", [300, 1500])
def test_a_source_that_is_wrong_or_slow_costs_under_three_per_cent(cost, chance, time, length):
    assert time_taken([0], list(range(1, length + 1)), COSTS[cost], Guesser(lambda job: chance, time)) < 1.03 * length


@pytest.mark.parametrize("cost, best", [("cheap", 1.98), ("step", 1.36)])
def test_a_good_source_comes_near_the_best_fixed_length(cost, best):
    assert time_taken([0], list(range(1, 1001)), COSTS[cost], Guesser(lambda job: 0.8, 0.12)) < 1000 / (0.92 * best)


def test_a_source_that_has_failed_is_taken_up_again_when_it_holds():
    late = Guesser(lambda job: len(job.tokens) > 300, 0.1)
    assert time_taken([0], list(range(1, 1001)), COSTS["cheap"], late) < 300 + 700 / 2
