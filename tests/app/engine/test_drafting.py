"""The drafter against a simulated clock."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.engine.drafting import Drafter, PassCosts

COSTS = {"cheap": lambda n: 0.05 * n, "steep": lambda n: 0.8 * n, "step": lambda n: 2.3 * (n > 1) + 0.2 * (n > 0)}


def time_taken(prompt, reply, extra):
    """In plain passes."""
    drafter, done, total = Drafter(prompt, PassCosts()), 0, 0.0
    while done < len(reply):
        draft = drafter.propose(len(reply) - done - 1)
        accepted = next((i for i, token in enumerate(draft) if token != reply[done + i]), len(draft))
        for token in reply[done : done + accepted + 1]:
            drafter.add(token)
        drafter.settle(len(draft), accepted, 1 + extra(len(draft)))
        done, total = done + accepted + 1, total + 1 + extra(len(draft))
    return total


@given(st.integers(0, 1000), st.sampled_from([2, 3, 10, 100]), st.sampled_from(list(COSTS)))
def test_drafts_that_miss_cost_at_most_three_per_cent(seed, vocabulary, cost):
    text = np.random.default_rng(seed).integers(0, vocabulary, 700).tolist()
    assert time_taken(text[:400], text[400:], COSTS[cost]) <= 1.03 * 300


@pytest.mark.parametrize("cost, speedup", [("cheap", 5), ("step", 2)])
def test_copying_with_small_changes_is_much_faster(cost, speedup):
    source = np.random.default_rng(0).integers(0, 5000, 600).tolist()
    edited = [*source[:200], 1, 2, *source[203:400], 3, *source[400:]]
    assert time_taken(source, edited, COSTS[cost]) < len(edited) / speedup
