"""OpenAI's /v1/completions and llama.cpp's /infill."""

import pytest
from support.server import events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says OpenAI's client, of this endpoint


@pytest.mark.parametrize("shape", ["text", "[text]", "ids", "[ids]"])
def test_every_form_of_one_prompt(gpt, reference, shape):
    ids = reference.tokenizer.encode_prompt("Once")
    prompt = {"text": "Once", "[text]": ["Once"], "ids": ids, "[ids]": [ids]}[shape]
    completion = gpt.completions.create(model="tiny", prompt=prompt, max_tokens=20, seed=3)
    assert completion.choices[0].text == reference.generate("Once", max_tokens=20, seed=3).text != ""
    assert completion.usage.prompt_tokens == len(ids)


def test_several_prompts_are_answered_in_order(gpt, reference):
    choices = gpt.completions.create(model="tiny", prompt=["a", "b"], n=2, max_tokens=6, seed=1).choices
    expected = [reference.generate(prompt, max_tokens=6, seed=seed).text for prompt in "ab" for seed in (1, 2)]
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(expected))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(http, reference, stream, max_tokens):
    ids = reference.tokenizer.encode_prompt("Once upon")
    body = {"prompt": "Once upon", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    response = http.post("/v1/completions", json=body | {"stream": stream})
    choices = [each["choices"][0] for each in (events(response) if stream else [response.json()])]
    reply = reference.generate(ids, max_tokens=max_tokens, temperature=0)
    assert "".join(choice["text"] for choice in choices) == "Once upon" + reply.text
    logits = reference.logits(ids + reply.tokens)
    rows = (logits - logits.logsumexp(-1, keepdims=True)).tolist()
    first, *scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    assert first is None
    assert scores == pytest.approx([rows[at][token] for at, token in enumerate(ids[1:] + reply.tokens)], abs=1e-3)


def test_suffix_fills_in_the_middle(gpt, script):
    script.say("b")
    choice = gpt.completions.create(model="tiny", prompt="a", suffix="c").choices[0]
    assert (choice.text, choice.finish_reason) == ("b", "stop")
    assert script.prompts == ["<fim_prefix>a<fim_suffix>c<fim_middle>"]


def test_logprobs_and_offsets(gpt, script):
    script.say("the é!")
    logprobs = gpt.completions.create(model="tiny", prompt="a", logprobs=2).choices[0].logprobs
    assert logprobs.tokens == ["the", " ", "\\xc3", "\\xa9", "!"]
    assert logprobs.text_offset == [0, 3, 4, 5, 5]
    assert [len(top) for top in logprobs.top_logprobs] == [2] * 5
    assert [
        top[token] for top, token in zip(logprobs.top_logprobs, logprobs.tokens, strict=True)
    ] == logprobs.token_logprobs


def test_stream(gpt, script):
    count = script.say("one two three")
    # The client's own type for a chunk forbids the null `finish_reason` that OpenAI sends.
    lenient = gpt.copy(_extra_kwargs={"_strict_response_validation": False})
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = lenient.completions.create(model="tiny", prompt="a", **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one two three"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage.completion_tokens) == ([], count)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "content", "stop_type", "word"),
    [
        ({"n_predict": -1, "seed": -1}, "x + y", "eos", ""),
        ({"n_predict": 3}, "x +", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
        ({"stop": ["+"]}, "x ", "word", "+"),
    ],
)
def test_infill(http, script, stream, options, content, stop_type, word):
    script.say("x + y")
    body = {"input_prefix": "f(", "prompt": "1, ", "input_suffix": ")", "input_extra": [{"filename": "a", "text": "g"}]}
    response = http.post("/infill", json={**body, **options, "stream": stream})
    parts = events(response) if stream else [response.json()]
    assert script.prompts == ["<fim_prefix>g\n\nf(1, <fim_suffix>)<fim_middle>"]
    assert "".join(part["content"] for part in parts) == content
    assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (parts[-1]["stop_type"], parts[-1]["stopping_word"], parts[-1]["tokens_evaluated"]) == (stop_type, word, 12)


def test_infill_probabilities_and_tokens(http, script):
    script.say("ab")
    answer = http.post(
        "/infill", json={"input_prefix": "", "input_suffix": "", "n_probs": 2, "return_tokens": True}
    ).json()
    entries = answer["completion_probabilities"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in entries] == [("a", 2), ("b", 2)]
    assert [entry["id"] for entry in entries] == answer["tokens"]


def test_infill_errors_have_llama_cpps_shape(http):
    error = http.post("/infill", json={"input_prefix": "x" * 3000, "input_suffix": ""}).json()["error"]
    assert (error["code"], error["type"]) == (400, "exceed_context_size_error")


GAP = {"input_prefix": "if a:\n", "prompt": "    ", "input_suffix": "\n"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "content", "stop_type"),
    [
        ({"n_indent": 4}, "b\n      c\n\t\t\t\td\n  ", "limit"),
        ({"n_indent": 2, "t_max_predict_ms": 1e9}, "b\n      c\n\t\t\t\td\n  e\n", "eos"),
        ({"t_max_predict_ms": 1e-9}, "b\n", "limit"),
    ],
)
def test_infill_ends_at_a_lesser_indent_or_at_a_late_line(http, script, stream, options, content, stop_type):
    script.say("b\n      c\n\t\t\t\td\n  e\n")
    response = http.post("/infill", json=GAP | options | {"stream": stream})
    parts = events(response) if stream else [response.json()]
    assert ("".join(part["content"] for part in parts), parts[-1]["stop_type"]) == (content, stop_type)


def test_llama_vims_warm_up_is_read_ahead_and_old_snippets_give_way(http, script):
    script.say("b")
    extra = {"input_extra": [{"text": letter * 700, "filename": "a", "time": [1, 2]} for letter in "pqrs"]}
    warm_up = {"input_prefix": "", "input_suffix": "", "n_predict": 0, "samplers": [], "response_fields": [""]}
    assert http.post("/infill", json=warm_up | extra).json() == {}
    fields = ["content", "truncated", "tokens_cached", "timings/prompt_n", "timings/predicted_per_token_ms"]
    answer = http.post("/infill", json=GAP | extra | {"response_fields": fields}).json()
    assert list(answer) == fields
    assert (answer["content"], answer["truncated"]) == ("b", True)
    assert answer["tokens_cached"] > 1400 and answer["timings/prompt_n"] < 20
    assert script.prompts[-1].startswith("<fim_prefix>rr")
