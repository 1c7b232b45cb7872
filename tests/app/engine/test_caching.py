"""However the engine gets to a token, it must be the one that a fresh pass over the whole sequence gives."""

import numpy as np
import pytest
from support.drafts import partly_right, untimed
from support.tiny import FAMILY_NAMES

from mlx_run.app.engine import prefixes
from mlx_run.archs.layers import keys, latent
from mlx_run.archs.network import MAX_DRAFT
from mlx_run.archs.ops import attention

EXACT = {"temperature": 0, "ignore_eos": True, "logprobs": 0}


def assert_as_fresh(model, prompt, reply, every):
    for place in range(0, len(reply.tokens), every):
        logits = np.array(next(model.logit_chunks(prompt + reply.tokens[:place], first=len(prompt) + place - 1)))[0]
        fresh = logits - np.log(np.exp(logits).sum())
        assert reply.logprobs[place].logprob == pytest.approx(fresh[reply.tokens[place]], abs=2e-4)
        assert reply.logprobs[place].logprob == pytest.approx(fresh.max(), abs=2e-4)


def first_state(stream):
    return next(iter(stream._engine._readings[stream._job].cache.states.values()))


@pytest.fixture
def small_steps(monkeypatch):
    """So that short sequences grow their caches and wrap their windows many times."""
    monkeypatch.setattr(keys, "STEP", 8)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_decoding_equals_a_fresh_pass_across_chunks_windows_and_length_classes(load, prompt, small_steps, family):
    model = load(family)
    model._engine.chunk = 17
    reply = model.generate(prompt[:50], max_tokens=30, **EXACT)
    model._engine.chunk = 512
    assert len(reply.tokens) == 30
    assert_as_fresh(model, prompt[:50], reply, every=7)


@pytest.mark.parametrize("family", ["phi3", "phi3small", "glm", "qwen35", "gemma4", "lfm2"])
def test_a_long_prompt_is_the_same_in_chunks_and_groups_of_any_size(load, prompt, monkeypatch, family):
    model, prompt = load(family), prompt[: 700 if family in ("phi3small", "glm") else 250]
    monkeypatch.setattr(latent, "EXPANSION_LIMIT", 90_000)
    whole = np.array(model.logits(prompt))
    monkeypatch.setattr(attention, "SCORE_LIMIT", 20_000)
    model._engine.chunk = 100
    np.testing.assert_allclose(np.array(model.logits(prompt)), whole, atol=2e-4)


def test_a_window_bounds_the_cache(load, prompt, small_steps):
    model = load("phi3")
    model._engine.chunk = 16
    stream = model.stream(prompt[:200], max_tokens=100, **EXACT)
    capacities = {first_state(stream).entries.shape[1] for _ in stream if not stream._job.ended}
    assert max(capacities) <= 23 + MAX_DRAFT + 2 * 8


def test_latent_attention_caches_one_entry_a_token(load, prompt):
    stream = load("glm").stream(prompt[:9], **EXACT)
    next(stream)
    assert first_state(stream).entries.shape[::2] == (1, 64 + 8)


@pytest.mark.parametrize("family", ["llama", "phi3", "phimoe", "glm", "qwen35", "gemma4", "gptoss", "lfm2"])
def test_chats_in_turn_with_a_cancelled_one_equal_cold_runs(load, prompt, small_steps, family):
    model = load(family)
    first, second = prompt[:40], prompt[:20] + prompt[100:120]
    for _ in range(3):
        for chat in (first, second):
            reply = model.generate(chat, max_tokens=9, **EXACT)
            assert_as_fresh(model, chat, reply, every=8)
            chat += reply.tokens + prompt[300:305]
        with model.stream(first[:30] + prompt[200:210], **EXACT) as cancelled:
            next(cancelled)


def test_a_second_turn_reads_only_its_new_tokens(load, prompt):
    model = load()
    reply = model.generate(prompt[:100], max_tokens=10, **EXACT)
    model.generate(prompt[300:350], max_tokens=2)
    assert model.generate(prompt[:100] + reply.tokens + [7, 8], max_tokens=1).stats.cached_tokens == 109


def test_the_same_prompt_is_answered_twice(load, prompt):
    model = load()
    cold, warm = (model.generate(prompt[:30], max_tokens=5, **EXACT) for _ in range(2))
    assert (warm.tokens, cold.stats.cached_tokens, warm.stats.cached_tokens) == (cold.tokens, 0, 29)
    model.forget()
    assert model.generate(prompt[:30], max_tokens=1).stats.cached_tokens == 0


def test_the_prefix_cache_is_bounded(load, prompt):
    model = load()
    kept = model._engine._runner.prefixes
    for start in range(0, 200, 10):
        model.generate(prompt[start : start + 10], max_tokens=1)
    assert len(kept._kept) == prefixes.MAX_KEPT
    kept._limit = 1
    model.generate(prompt[500:510], max_tokens=1)
    assert len(kept._kept) == 1


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_streams_that_share_passes_give_what_they_give_alone(load, prompt, family):
    model, prompts = load(family), [prompt[:5], prompt[10:70], prompt[100:240]]
    options = {"max_tokens": 10, "seed": 3, "repetition_penalty": 1.3, "ignore_eos": True}
    alone = [model.generate(ids, **options).tokens for ids in prompts]
    model.forget()
    streams = [model.stream(prompts[0], **options)]
    next(streams[0])
    streams += [model.stream(ids, **options) for ids in prompts[1:]]
    assert [stream.finish().tokens for stream in streams] == alone


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_seed_gives_the_same_tokens_with_any_drafts(load, prompt, small_steps, monkeypatch, family):
    model, start = load(family), prompt[:45]
    options = {"max_tokens": 40, "seed": 5, "frequency_penalty": 0.4, "repetition_penalty": 1.1, "ignore_eos": True}
    plain = model.generate(start, draft=False, **options)
    partly_right(monkeypatch, start + plain.tokens)
    untimed(model)
    drafted = model.generate(start, **options)
    assert drafted.tokens == plain.tokens
    assert drafted.stats.drafted_tokens > 5
