"""How many tokens are read again, counted."""

import json

import numpy as np
import pytest
from support.tiny import TEMPLATE, write_tiny

import mlx_run

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6, "logit_bias": {1: -100, 2: -100}}
ROOMY = {"max_position_embeddings": 16384, "rope_scaling": None}
# As Qwen3.5's: a reply starts inside its reasoning, of which later prompts have nothing.
THINKING = TEMPLATE.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
OPENING = 7  # tokens
FORGETFUL = ["phi3", "qwen35", "gemma4", "lfm2"]


def thinker(folder, family):
    file = write_tiny(folder, family, **ROOMY) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": THINKING}))
    return mlx_run.load(folder, dtype="float32")


def words(count, seed=0):
    return "".join(np.random.default_rng(seed).choice(list("abcdefg "), count))


def say(role, text):
    return {"role": role, "content": text}


def unread(reply):
    return reply.stats.prompt_tokens - reply.stats.cached_tokens


def assert_as_cold(model, messages, reply):
    model.forget()
    assert model.chat(messages, **GREEDY).tokens == reply.tokens


@pytest.mark.parametrize("family", FORGETFUL)
def test_a_turn_reads_from_the_last_reply_on_and_a_new_chat_from_after_its_system_prompt(tmp_path, family):
    model, system = thinker(tmp_path, family), say("system", words(8000))
    messages = [system, say("user", words(100, 1))]
    model.chat(messages, **GREEDY)
    for turn in range(8):
        answered = len(model.tokenizer.encode_chat(messages)) - OPENING
        messages += [say("assistant", words(40, turn)), say("user", words(50, turn))]
        assert model.chat(messages, **GREEDY).stats.cached_tokens == answered
    for seed in (2, 3):
        assert unread(model.chat([system, say("user", words(60, seed))], **GREEDY)) <= 60 + 25
    assert unread(model.chat(messages, **GREEDY)) <= OPENING


@pytest.mark.parametrize("kernels", ["", "mlx"])
@pytest.mark.parametrize("family", FORGETFUL)
def test_after_a_loop_of_tools_the_next_question_reads_from_the_last_question_on(
    tmp_path, monkeypatch, family, kernels
):
    monkeypatch.setenv("MLX_RUN_KERNELS", kernels)
    model, asked = thinker(tmp_path, family), [say("system", words(60)), say("user", words(50, 1))]
    for steps in range(9):
        model.chat(asked + [say("assistant", "first"), say("tool", words(20))] * steps, **GREEDY)
    rewritten = [*asked, say("assistant", "second"), say("user", "And?")]
    reply = model.chat(rewritten, **GREEDY)
    assert reply.stats.cached_tokens == len(model.tokenizer.encode_chat(asked)) - OPENING
    assert_as_cold(model, rewritten, reply)


def test_a_long_text_is_not_read_again_for_another_question_about_it(tmp_path):
    model = thinker(tmp_path, "phi3")
    model.chat([say("user", words(1500) + "Who wrote this?")], **GREEDY)
    reply = model.chat(messages := [say("user", words(1500) + "When?")], **GREEDY)
    assert unread(reply) < 256
    assert_as_cold(model, messages, reply)


def test_snapshots_stay_within_the_bound(tmp_path):
    model, messages = thinker(tmp_path, "phi3"), [say("system", words(60))]
    prefixes, cost = model._engine._runner.prefixes, model._engine.network.new_cache(0).snapshot_bytes
    prefixes._limit = 3 * cost
    for turn in range(5):
        model.chat(messages := [*messages, say("user", words(30, turn))], **GREEDY)
        messages.append(say("assistant", "Yes."))
    (kept,) = prefixes._kept
    assert len(kept.cache.snapshots) == 3
    assert model.chat([messages[0], say("user", "Hi")], **GREEDY).stats.cached_tokens > 60


@pytest.mark.parametrize("limit", [1, 1 << 30])
def test_short_requests_on_the_side_leave_a_long_prompt(load, prompt, limit):
    model = load()
    model._engine._runner.prefixes._limit = limit
    model.generate(prompt, **GREEDY)
    for start in range(1, 19):
        model.generate(prompt[start : start + 12], max_tokens=1)
    assert unread(model.generate([*prompt, 9], **GREEDY)) <= 1
    model.generate([*prompt[:600], 7, 7], max_tokens=1)  # shares most of it
    assert unread(model.generate([*prompt, 8], **GREEDY)) <= 1


def test_a_long_prompt_that_never_comes_again_gives_way(load, prompt):
    model = load()
    model._engine._runner.prefixes._limit = 1
    model.generate(prompt[:200], **GREEDY)
    assert [unread(model.generate(prompt[300:360], **GREEDY)) for _ in range(6)][-1] == 1


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_requests_that_come_together_read_their_common_start_once(load, prompt, family):
    model, prompts = load(family, **ROOMY), [prompt[:300], prompt[:300], prompt[:200] + prompt[400:550]]
    model._engine.chunk = 128
    replies = [stream.finish() for stream in [model.stream(ids, **GREEDY) for ids in prompts]]
    assert list(map(unread, replies)) == [300, 1, 150]
    for ids, reply in zip(prompts, replies, strict=True):
        model.forget()
        assert model.generate(ids, **GREEDY).tokens == reply.tokens


def test_a_reply_of_no_tokens_leaves_its_prompt_read(load, prompt):
    model = load()
    assert model.generate(prompt[:50], max_tokens=0).finish_reason == "length"
    assert unread(model.generate(prompt[:60], **GREEDY)) == 10
