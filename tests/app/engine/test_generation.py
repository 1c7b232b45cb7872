import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.tiny import TOKENS, write_tiny

import mlx_run
from mlx_run.errors import ContextOverflowError, InputError, NumericalError

STOP = TOKENS.index("<|im_end|>")
ENDLESS = {"temperature": 0, "ignore_eos": True}


def test_a_trained_model_answers_and_stops(trained_model):
    reply = trained_model.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"


def test_a_stop_string_ends_a_trained_reply(trained_model):
    reply = trained_model.generate("1, 2, 3, 4,", temperature=0, stop="7, 8", max_tokens=30)
    assert (reply.text, reply.finish_reason, reply.stop_string) == (" 5, 6, ", "stop", "7, 8")


def test_the_stop_token_is_not_part_of_the_reply(load):
    reply = load().generate("hello", logit_bias={STOP: 100})
    assert (reply.text, reply.tokens, reply.finish_reason) == ("", [], "stop")


def test_with_no_limit_a_reply_runs_to_the_end_of_the_context(load, prompt):
    reply = load(context=150).generate(prompt[:10], **ENDLESS)
    assert (len(reply.tokens), reply.finish_reason) == (140, "length")


@pytest.mark.parametrize("limit", [0, 1, 2, 7])
def test_pieces_add_up_to_the_reply(load, prompt, limit):
    stream = load().stream(prompt[:5], max_tokens=limit, **ENDLESS)
    pieces = list(stream)
    assert "".join(map(str, pieces)) == stream.reply.text
    assert [token for piece in pieces for token in piece.tokens] == stream.reply.tokens
    assert (stream.reply.stats.reply_tokens, stream.done) == (limit, True)


def test_a_prompt_past_the_context_is_refused_with_both_numbers(load, prompt):
    with pytest.raises(ContextOverflowError, match=r"100 tokens.* 64"):
        load(context=64).generate(prompt[:100])


def test_a_chat_drops_old_turns_and_says_so(load):
    messages = [{"role": role, "content": "x" * 20} for role in ["system", *["user", "assistant"] * 4, "user"]]
    model = load(context=160)
    assert "oldest messages" in model.chat(messages, max_tokens=1).notices[0]
    with pytest.raises(ContextOverflowError):
        model.chat(messages, drop_old_turns=False)


def test_a_chat_without_a_template_is_a_completion_and_says_so(tmp_path):
    (write_tiny(tmp_path) / "tokenizer_config.json").write_text("{}")
    model = mlx_run.load(tmp_path)
    reply = model.chat([{"role": "user", "content": "hello"}], max_tokens=5, **ENDLESS)
    assert reply.tokens == model.generate("hello", max_tokens=5, **ENDLESS).tokens
    assert "no chat template" in reply.notices[0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_never_a_clean_stop(load, temperature):
    model = load(edit=lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].fill(3e38))
    with pytest.raises(NumericalError):
        model.generate("hello", temperature=temperature)


def test_one_logit_that_is_not_a_number_is_noticed(load):
    model = load(edit=lambda tensors: tensors["lm_head.weight"].__setitem__(77, 3e38))
    with pytest.raises(NumericalError):
        model.generate("hello", max_tokens=3)


def test_cancelling_stops_a_prefill_within_a_chunk(load, prompt):
    model, read = load(), []
    model._engine.chunk = 64
    stream = model.stream(prompt, progress=lambda stage, done, total: (read.append(done), done and stream.cancel()))
    assert (list(stream), stream.reply.finish_reason, max(read)) == ([], "cancelled", 64)


def test_a_long_prompt_does_not_stall_a_running_reply(load, prompt):
    model = load()
    running = model.stream(prompt[:5], **ENDLESS)
    next(running)
    model.generate(prompt, max_tokens=1)
    assert len(running.poll()) >= 5


def test_a_dropped_stream_stops(load, prompt):
    model = load()
    next(model.stream(prompt[:5], **ENDLESS))
    model.step()
    assert not model._engine._jobs


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_after_a_pass_breaks_off_the_next_request_is_right(load, prompt, monkeypatch, failure):
    model = load()
    expected = model.generate(prompt[:20], max_tokens=5, **ENDLESS).tokens
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(model._engine.network, "unembed", lambda *state: (_ for _ in ()).throw(failure))
        model.generate(prompt[:19] + prompt[50:60])
    assert model.generate(prompt[:20], max_tokens=5, **ENDLESS).tokens == expected


@pytest.mark.parametrize("family", ["llama", "phi3small", "glm"])
def test_threads_share_a_model(load, prompt, family):
    model, prompts = load(family), [prompt[start : start + 30] for start in range(0, 180, 30)]
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(lambda ids: model.generate(ids, max_tokens=20, **ENDLESS).tokens, prompts))
    assert together == [model.generate(ids, max_tokens=20, **ENDLESS).tokens for ids in prompts]


def test_a_schema_constrains_even_a_random_model(load):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    reply = load().chat([{"role": "user", "content": "hello"}], schema=schema, seed=0)
    assert isinstance(json.loads(reply.text)["ok"], bool)


def test_a_reply_that_misses_its_schema_is_an_error_unless_it_was_cut_short(load):
    model, schema = load(), {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(mlx_run.Error, match="does not fit its schema"):
        model.generate("hello", schema=schema, seed=0)
    assert model.generate("hello", schema=schema, max_tokens=1).finish_reason == "length"


@pytest.mark.parametrize(
    "stated, temperature",
    [(None, 0.7), ({}, 0), ({"do_sample": True}, 0.7), ({"do_sample": False, "temperature": 1}, 0)],
)
def test_a_generation_config_that_asks_for_no_sampling_means_greedy(tmp_path, stated, temperature):
    write_tiny(tmp_path)
    if stated is not None:
        (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    assert mlx_run.load(tmp_path).defaults.temperature == temperature


def test_defaults_come_from_the_model(tmp_path):
    stated = {"temperature": 0.2, "top_k": 7, "top_p": "high", "max_new_tokens": 3}
    (write_tiny(tmp_path) / "generation_config.json").write_text(json.dumps(stated))
    defaults = mlx_run.load(tmp_path).defaults
    assert (defaults.temperature, defaults.top_k, defaults.top_p, defaults.max_tokens) == (0.2, 7, 0.95, None)


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ("", {}, "empty"),
        (b"hi", {}, "decode bytes"),
        ([264], {}, "Token 264"),
        ([-1], {}, "Token -1"),
        ([{"role": "user"}], {}, "call chat"),
        ("a", {"temp": 1}, "no option 'temp'"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"logit_bias": {999: 1}}, "999"),
    ],
)
def test_bad_input_is_named(tmp_path, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        mlx_run.load(write_tiny(tmp_path)).generate(prompt, **options)


@pytest.mark.parametrize("limit", [0, 2])
def test_the_prompt_gets_the_log_probabilities_of_its_logits_even_if_it_was_cached(load, prompt, limit):
    model, ids = load(), prompt[:140]
    model.generate(ids, max_tokens=1)
    other = model.stream(prompt[200:205], **ENDLESS)
    reply = model.generate(ids, prompt_logprobs=2, max_tokens=limit, **ENDLESS)
    logits = np.array(model.logits(ids))[:-1]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert [each.token for each in reply.prompt_logprobs] == ids[1:]
    assert [each.top[0][0] for each in reply.prompt_logprobs] == expected.argmax(axis=1).tolist()
    np.testing.assert_allclose(
        [each.logprob for each in reply.prompt_logprobs], expected[range(139), ids[1:]], atol=2e-4
    )
    assert reply.tokens == model.generate(ids, max_tokens=limit, **ENDLESS).tokens
    assert other.poll()
