import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.engine.sampling import Rows, Sampler, guess, pick
from mlx_run.app.exchange.options import Options
from mlx_run.archs.ops.devices import choose_ops
from mlx_run.archs.ops.plain import Ops

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}


@pytest.fixture(params=["default", "mlx"], scope="module")
def ops(request):
    return Ops(mx.float32) if request.param == "mlx" else choose_ops("float32")


def sampler(size, prompt=(0,), **options):
    return Sampler(Options().merged(**OFF | options), list(prompt), size)


def rows(chooser, count=1, allowed=None):
    return Rows(chooser, [allowed] * count, [0] * (count - 1))


def tiled(logits, count):
    return mx.array(np.tile(logits, (count, 1)), mx.float32)


def expected_shares(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    shares = np.exp((logits[order] - logits.max()) / temperature)
    shares /= shares.sum()
    kept = (np.cumsum(shares) - shares <= top_p) & (shares >= min_p * shares[0])
    result = np.zeros(len(logits))
    result[order[kept]] = shares[kept] / shares[kept].sum()
    return result


@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1, 2.5]),
    top_k=st.sampled_from([0, 1, 5, 500]),
    top_p=st.sampled_from([0, 0.6, 1]),
    min_p=st.sampled_from([0, 0.2]),
)
def test_draws_follow_the_filtered_distribution(ops, seed, temperature, top_k, top_p, min_p):
    logits, draws = np.random.default_rng(seed).normal(0, 2, 20).astype(np.float32), 4000
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    picks = pick(ops, tiled(logits, draws), [rows(sampler(20, seed=seed, **options), draws)])
    seen, expected = np.bincount(np.array(picks.tokens), minlength=20) / draws, expected_shares(logits, **options)
    np.testing.assert_allclose(seen, expected, atol=0.035)
    assert not seen[expected == 0].any()


@pytest.mark.parametrize("temperature", [0, -1, 1e-30])
def test_a_temperature_of_zero_or_less_is_greedy(ops, temperature):
    assert pick(ops, tiled([1, 1.01, 0], 1), [rows(sampler(3, temperature=temperature))]).tokens.tolist() == [1]


@pytest.mark.parametrize(
    "options, logits, winner",
    [
        ({"repetition_penalty": 2}, [3, 3, 3, 1.6], 3),
        ({"repetition_penalty": 2}, [-1, -1, -1, -1.9], 3),
        ({"repetition_penalty": 2, "repetition_window": 3}, [1.7, 3, 3, 1.6], 0),
        ({"repetition_penalty": 2, "repetition_window": 2}, [1.7, 3, 3, 1.6], 0),
        ({"repetition_penalty": 2, "repetition_window": 1}, [1.7, 2, 3, 1.6], 1),
        ({"repetition_penalty": 2, "repetition_window": 0}, [1.7, 2, 3, 1.6], 2),
        ({"presence_penalty": 1}, [1, 1.9, 1.9, 0], 0),
        ({"presence_penalty": 1}, [1, 2.2, 2.1, 0], 1),
        ({"frequency_penalty": 1}, [1, 2.2, 2.1, 0], 2),
        ({"logit_bias": {3: 5}}, [1, 2, 3, 0], 3),
    ],
)
def test_penalties_after_prompt_0_and_reply_1_1_2(ops, options, logits, winner):
    chooser = sampler(4, temperature=0, **options)
    chooser.record(1)
    chooser.record(1)
    assert pick(ops, tiled(logits, 1), [Rows(chooser, [None], [2])]).tokens.tolist() == [winner]


@pytest.mark.parametrize("top_k", [0, 3])
def test_only_allowed_tokens_are_drawn(ops, top_k):
    logits, allowed = tiled([9, 0, 9, 0, 9], 200), np.array([0, 1, 0, 1, 0], bool)
    assert set(pick(ops, logits, [rows(sampler(5, seed=0, top_k=top_k), 200, allowed)]).tokens.tolist()) == {1, 3}


def test_draws_are_unbiased_among_many_tokens_and_independent_of_the_one_before(ops):
    shares, draws = np.random.default_rng(0).dirichlet(np.full(64, 5)), 30_000
    tokens = np.array(pick(ops, tiled(np.log(shares), draws), [rows(sampler(64, seed=1), draws)]).tokens)
    seen, expected = np.bincount(tokens[::2] * 64 + tokens[1::2], minlength=64 * 64), np.outer(shares, shares).ravel()
    assert ((seen - expected * draws / 2) ** 2 / (expected * draws / 2)).mean() == pytest.approx(1, abs=0.08)
    assert ((np.bincount(tokens) - shares * draws) ** 2 / (shares * draws)).mean() < 1.6


def test_a_guess_from_similar_logits_mostly_draws_the_same_token(ops):
    random, draws = np.random.default_rng(0), 500
    logits, chooser = random.normal(0, 1, 50), rows(sampler(50, seed=0, top_k=40), draws)
    guesses = [token for token, _ in guess(ops, tiled(logits + random.normal(0, 0.2, 50), draws), [chooser])]
    assert np.mean(np.array(pick(ops, tiled(logits, draws), [chooser]).tokens) == guesses) > 0.8


def test_replies_sampled_together_get_what_they_get_alone(ops):
    logits = np.random.default_rng(0).normal(0, 2, (15, 30)).astype(np.float32)
    settings = [{"temperature": 0}, {"top_k": 5}, {"top_k": 5, "presence_penalty": 3}, {"top_p": 0.8}, {}]
    replies = [rows(sampler(30, seed=seed, **options), 3) for seed, options in enumerate(settings)]
    alone = [
        pick(ops, mx.array(own), [each]).tokens.tolist() for own, each in zip(np.split(logits, 5), replies, strict=True)
    ]
    assert np.reshape(pick(ops, mx.array(logits), replies).tokens.tolist(), (5, 3)).tolist() == alone


def test_logprobs_are_those_of_the_unchanged_logits(ops):
    chooser = sampler(3, temperature=0, logprobs=2, logit_bias={0: 9})
    (entry,) = pick(ops, tiled(np.log([1, 6, 3]), 1), [rows(chooser)]).logprob(0, 0, 2)
    assert np.exp(entry.logprob) == pytest.approx(0.1)
    assert [(token, round(np.exp(logprob), 5)) for token, logprob in entry.top] == [(1, 0.6), (2, 0.3)]


@pytest.mark.parametrize("count", [1, 5, 40])
def test_the_likeliest_of_a_large_vocabulary_are_those_of_a_stable_sort(ops, count):
    logits = np.random.default_rng(count).normal(0, 3, (3, 64 * 400)).round().astype(np.float32)
    logits[2, 20:] = -np.inf
    best, ids = ops.largest(mx.array(logits), count)
    np.testing.assert_array_equal(ids, np.argsort(-logits, kind="stable")[:, :count])
    np.testing.assert_array_equal(best, -np.sort(-logits)[:, :count])
