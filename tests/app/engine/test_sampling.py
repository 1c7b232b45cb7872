import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.engine.sampling import Sampler
from mlx_run.app.exchange.options import Options
from mlx_run.archs.ops.devices import choose_ops

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


def sampler(size, prompt=(0,), **options):
    return Sampler(choose_ops("float32"), Options().merged(**OFF | options), list(prompt), size)


def expected_shares(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    shares = np.exp((logits[order] - logits.max()) / temperature)
    shares /= shares.sum()
    kept = (np.cumsum(shares) - shares <= top_p) & (shares >= min_p * shares[0])
    result = np.zeros(len(logits))
    result[order[kept]] = shares[kept] / shares[kept].sum()
    return result


@given(
    st.integers(0, 1000),
    st.sampled_from([0.3, 1, 2.5]),
    st.sampled_from([0, 1, 5, 500]),
    st.sampled_from([0, 0.6, 1]),
    st.sampled_from([0, 0.2]),
)
def test_draws_follow_the_filtered_distribution(seed, temperature, top_k, top_p, min_p):
    logits, draws = np.random.default_rng(seed).normal(0, 2, 20).astype(np.float32), 4000
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    picks = sampler(20, seed=seed, **options).pick(mx.array(np.tile(logits, (draws, 1))), 0, None, None)
    seen, expected = np.bincount(np.array(picks.tokens), minlength=20) / draws, expected_shares(logits, **options)
    np.testing.assert_allclose(seen, expected, atol=0.035)
    assert not seen[expected == 0].any()


@pytest.mark.parametrize("temperature", [0, -1, 1e-30])
def test_a_temperature_of_zero_or_less_is_greedy(temperature):
    assert sampler(3, temperature=temperature).pick(mx.array([[1.0, 1.01, 0]]), 0, None, None).tokens.tolist() == [1]


@pytest.mark.parametrize(
    "options, logits, winner",
    [
        ({"repetition_penalty": 2}, [3, 3, 3, 1.6], 3),
        ({"repetition_penalty": 2}, [-1, -1, -1, -1.9], 3),
        ({"presence_penalty": 1}, [1, 1.9, 1.9, 0], 0),
        ({"presence_penalty": 1}, [1, 2.2, 2.1, 0], 1),
        ({"frequency_penalty": 1}, [1, 2.2, 2.1, 0], 2),
        ({"logit_bias": {3: 5}}, [1, 2, 3, 0], 3),
    ],
)
def test_penalties_after_prompt_0_and_reply_1_1_2(options, logits, winner):
    chooser = sampler(4, temperature=0, **options)
    chooser.record(1)
    chooser.record(1)
    assert chooser.pick(mx.array([logits], mx.float32), 3, mx.array([2]), None).tokens.tolist() == [winner]


@pytest.mark.parametrize("top_k", [0, 3])
def test_only_allowed_tokens_are_drawn(top_k):
    logits, allowed = mx.array(np.tile([9.0, 0, 9, 0, 9], (200, 1)), mx.float32), np.array([0, 1, 0, 1, 0], bool)
    assert set(sampler(5, seed=0, top_k=top_k).pick(logits, 0, None, allowed).tokens.tolist()) == {1, 3}


def test_logprobs_are_those_of_the_unchanged_logits():
    picks = sampler(3, temperature=0, logprobs=2, logit_bias={0: 9}).pick(
        mx.log(mx.array([[1.0, 6, 3]])), 0, None, None
    )
    (entry,) = picks.logprob(0, 0)
    assert np.exp(entry.logprob) == pytest.approx(0.1)
    assert [(token, round(np.exp(logprob), 5)) for token, logprob in entry.top] == [(1, 0.6), (2, 0.3)]
