import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from support.server import client_for, running_server
from support.tiny import write_tiny

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
QWEN_CALLS = (
    'Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "123", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
)
GLM_CALLS = (
    "Looking.<tool_call>weather<arg_key>city</arg_key><arg_value>123</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>"
)


@pytest.fixture(params=["whole", "streamed"])
def chat(request, gpt):
    """Asks either way. The client's own code puts a stream together."""

    def ask(messages=HELLO, **options):
        if request.param == "whole":
            return gpt.chat.completions.create(model="tiny", messages=messages, **options)
        state = ChatCompletionStreamState()
        options |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in gpt.chat.completions.create(model="tiny", messages=messages, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def calls_of(completion):
    return [(c.function.name, json.loads(c.function.arguments)) for c in completion.choices[0].message.tool_calls or ()]


def test_reply_and_usage_are_the_python_apis(chat, reference):
    options = {"max_tokens": 30, "temperature": 0.9, "top_p": 0.8, "seed": 7, "frequency_penalty": 0.5}
    expected = reference.chat(HELLO, top_k=5, **options)
    completion = chat(extra_body={"top_k": 5}, **options)
    assert completion.model == "tiny"
    assert completion.choices[0].message.content == expected.text != ""
    assert completion.choices[0].finish_reason == expected.finish_reason
    usage, prompt = completion.usage, expected.stats.prompt_tokens
    assert (usage.prompt_tokens, usage.total_tokens) == (prompt, prompt + len(expected.tokens))


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "alpha beta gamma ď🙂\u2028" * 5, "stop"),
        ({"stop": "beta gamma"}, "alpha ", "stop"),
        ({"stop": ["zzz", "gamma"]}, "alpha beta ", "stop"),
        ({"max_tokens": -1}, "alpha beta gamma ď🙂\u2028" * 5, "stop"),
        ({"max_tokens": 3}, "alp", "length"),
        ({"max_completion_tokens": 4}, "alph", "length"),
    ],
)
def test_endings(chat, script, options, text, reason):
    script.say("alpha beta gamma ď🙂\u2028" * 5)
    choice = chat(**options).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text, reason)


def test_several_choices_differ_and_repeat_with_a_seed(chat, reference):
    completion = chat(n=3, seed=5, max_tokens=9, extra_body={"ignore_eos": True})
    expected = [reference.chat(HELLO, seed=seed, max_tokens=9, ignore_eos=True) for seed in (5, 6, 7)]
    assert [choice.message.content for choice in completion.choices] == [reply.text for reply in expected]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (expected[0].stats.prompt_tokens, 27)


def test_stream_has_openais_framing(http, script):
    script.say("Hi")
    response = http.post("/v1/chat/completions", json={"messages": HELLO, "stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert not any("usage" in chunk for chunk in chunks)


def test_roles_parts_and_calls_reach_the_template(chat, script):
    script.say("Wet.")
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]},
        {"role": "assistant", "content": None, "refusal": None, "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
    ]
    chat(messages, tools=TOOLS)
    assert script.prompts == [
        "tools: weather,now\n<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nOne\nTwo<|im_end|>\n"
        "<|im_start|>assistant\n<think>Hm</think>"
        '[weather {"city": "Oslo"}]<|im_end|>\n<|im_start|>tool c1\nRain<|im_end|>\n'
        "<|im_start|>assistant\n"
    ]


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "low"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}]
)
def test_reasoning_is_set_apart(chat, script, options):
    script.say("a</think>b")
    message = chat(**options).choices[0].message
    assert (message.reasoning_content, message.content) == ("a", "b")


@pytest.mark.parametrize("said", [QWEN_CALLS, GLM_CALLS])
def test_tool_calls(chat, script, said):
    script.say(said)
    completion = chat(tools=TOOLS)
    assert calls_of(completion) == [("weather", {"city": "123", "days": 2}), ("now", {})]
    choice = completion.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_one_call_at_most_unless_parallel(chat, script):
    script.say(GLM_CALLS)
    assert [name for name, _ in calls_of(chat(tools=TOOLS, parallel_tool_calls=False))] == ["weather"]


@pytest.mark.parametrize(("said", "choice"), [(GLM_CALLS, "none"), ('<tool_call>{"name": </tool_call>', "auto")])
def test_forbidden_and_malformed_calls_stay_text(chat, script, said, choice):
    script.say(said)
    completion = chat(tools=TOOLS, tool_choice=choice)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (said, "stop")
    assert not calls_of(completion)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    start: Place
    by_sea: bool


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_a_random_model_can_be_made_to_call(chat, choice):
    """Trip's schema has a `$ref`, which must survive being nested."""
    tools = [openai.pydantic_function_tool(Place), openai.pydantic_function_tool(Trip)]
    names = set()
    for seed in range(6):
        options = {"seed": seed, "temperature": 5, "parallel_tool_calls": False, "extra_body": {"min_p": 0}}
        completion = chat(tools=tools, tool_choice=choice, reasoning_effort="none", **options)
        [(name, arguments)] = calls_of(completion)
        {"Place": Place, "Trip": Trip}[name].model_validate(arguments)
        assert completion.choices[0].finish_reason == "tool_calls"
        assert not completion.choices[0].message.content
        names.add(name)
    assert names == ({"Place", "Trip"} if choice == "required" else {"Trip"})


def test_a_required_call_that_is_cut_short_is_text(chat, script):
    script.say("[weather {}]")
    choice = chat(tools=TOOLS, tool_choice="required", max_tokens=4).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("[wea", "length")


def test_json_schema(gpt):
    completion = gpt.chat.completions.parse(model="tiny", messages=HELLO, response_format=Trip, seed=1)
    assert isinstance(completion.choices[0].message.parsed, Trip)


def test_json_object(chat, script):
    script.say('{"a": 1}x')
    assert json.loads(chat(response_format={"type": "json_object"}).choices[0].message.content) == {"a": 1}


def test_logprobs_are_the_softmax_of_the_logits(chat, reference):
    completion = chat(max_tokens=5, temperature=0, logprobs=True, top_logprobs=3)
    entries, prompt = completion.choices[0].logprobs.content, reference.tokenizer.encode_chat(HELLO)
    logits = reference.logits(prompt + [entry.id for entry in entries])[len(prompt) - 1 : -1]
    assert len(entries) == 5
    for entry, row in zip(entries, (logits - logits.logsumexp(-1, keepdims=True)).tolist(), strict=True):
        assert entry.logprob == pytest.approx(row[entry.id], abs=1e-3)
        assert bytes(entry.bytes) == reference.tokenizer.token_bytes(entry.id)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(sorted(row)[:-4:-1], abs=1e-3)


def test_logit_bias(chat, reference):
    [token] = reference.tokenizer.encode("z")
    assert chat(logit_bias={str(token): 100}, max_tokens=3).choices[0].message.content == "zzz"


def test_overflow_names_both_numbers_and_drops_no_turn(chat, reference):
    messages = [{"role": "user", "content": "x" * 3000}, {"role": "assistant", "content": "y"}, *HELLO]
    with pytest.raises(openai.BadRequestError) as caught:
        chat(messages)
    assert caught.value.code == "context_length_exceeded"
    assert str(len(reference.tokenizer.encode_chat(messages))) in caught.value.message
    assert "2048" in caught.value.message


def test_a_model_without_a_template_completes_and_says_so(tmp_path):
    folder = write_tiny(tmp_path / "basé")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    with running_server(folder) as server, client_for(server) as http:
        response = http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 2})
    assert response.status_code == 200
    assert "no chat template" in response.headers["x-mlx-run-notice"]


def test_a_trained_model_answers(trained_folder):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with running_server(trained_folder) as server, client_for(server) as http:
        answer = http.post("/v1/chat/completions", json={"messages": question, "temperature": 0, "max_tokens": 10})
    assert "Paris" in answer.json()["choices"][0]["message"]["content"]
