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
