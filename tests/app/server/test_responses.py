"""OpenAI's Responses API, through its own client and in the shapes that Codex sends."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from support.agent import call
from support.server import events

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, gpt):
    def ask(given="Hello", **options):
        if request.param == "whole":
            return gpt.responses.create(model="tiny", input=given, **options)
        with gpt.responses.stream(model="tiny", input=given, **options) as stream:
            return list(stream)[-1].response

    return ask


def test_reply_and_usage_are_the_python_apis(ask, reference):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    expected = reference.chat(messages, max_tokens=20, temperature=0, ignore_eos=True)
    response = ask(instructions="Be brief.", max_output_tokens=20, temperature=0, extra_body={"ignore_eos": True})
    assert (response.model, response.output_text) == ("tiny", expected.text)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.stats.prompt_tokens, 20)


def test_a_round_of_reasoning_and_calls(ask, script):
    script.say(f"Hm</think>Looking.{call('weather', city='Oslo')}{call('weather', city='Lima')}")
    options = {"tools": [WEATHER], "reasoning": {"effort": "low", "summary": "auto"}}
    response = ask(**options)
    reasoning, message, first, second = response.output
    assert (reasoning.content[0].text, reasoning.summary[0].text, message.content[0].text) == ("Hm", "Hm", "Looking.")
    assert (first.name, json.loads(first.arguments), response.status) == ("weather", {"city": "Oslo"}, "completed")
    assert response.usage.output_tokens_details.reasoning_tokens == 2

    picture = [{"type": "input_image", "image_url": "data:image/png;base64,cGl4ZWxz"}]
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": output}
        for each, output in ((first, "Rain"), (second, picture))
    ]
    ask([{"role": "user", "content": "Hello"}, *(item.to_dict() for item in response.output), *results], **options)
    assert (
        "<|im_start|>assistant\n<think>Hm</think>"
        'Looking.[weather {"city": "Oslo"}][weather {"city": "Lima"}]<|im_end|>\n'
        f"<|im_start|>tool {first.call_id}\nRain<|im_end|>\n<|im_start|>tool {second.call_id}\n[This result held"
    ) in script.prompts[-1]


def test_namespaced_and_custom_tools_come_back_as_they_were_offered(ask, script):
    tools = [
        {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]},
        {"type": "custom", "name": "patch"},
    ]
    script.say(call("sky__weather", city="Oslo") + call("patch", input="+a\n-b"))
    function, custom = output = ask(tools=tools).output
    assert (function.type, function.namespace, function.name) == ("function_call", "sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "+a\n-b")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"}
    ask([{"role": "user", "content": "Hello"}, *(item.to_dict() for item in output), result], tools=tools)
    assert '[sky__weather {"city": "Oslo"}][patch {"input": "+a\\n-b"}]' in script.prompts[-1]


def test_a_choice_narrows_the_tools(ask, script):
    script.say("No.")
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "now"}]}
    tools = [WEATHER, {"type": "function", "name": "now", "parameters": None, "strict": True}]
    ask(tools=tools, tool_choice=allowed)
    assert script.prompts[0].startswith("tools: now\n")
    forced = ask(tools=tools, tool_choice={"type": "function", "name": "now"}, parallel_tool_calls=False)
    assert forced.output[-1].name == "now"


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


def test_a_format(gpt):
    assert isinstance(gpt.responses.parse(model="tiny", input="Where?", text_format=Place).output_parsed, Place)


def test_the_events_are_numbered_and_in_order(http, script):
    script.say(f"Hi{call('weather')}")
    sent = events(http.post("/v1/responses", json={"input": "Hello", "tools": [WEATHER], "stream": True}))
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    names = [event["type"].removeprefix("response.") for event in sent]
    assert " ".join(name for name, before in zip(names, ["", *names], strict=False) if name != before) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.done content_part.done "
        "output_item.done output_item.added function_call_arguments.delta function_call_arguments.done "
        "output_item.done completed"
    )
    assert [event["item"] for event in sent if event["type"].endswith("item.done")] == sent[-1]["response"]["output"]


def test_a_failure_in_mid_stream_is_the_last_event(gpt, script):
    script.failure = RuntimeError()
    *_, last = gpt.responses.create(model="tiny", input="Hello", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_old_turns_go_only_if_that_is_asked_for(ask, script):
    turns = [
        {"role": role, "content": text} for role, text in (("user", "x" * 3000), ("assistant", "y"), ("user", "z"))
    ]
    with pytest.raises(openai.BadRequestError) as caught:
        ask(turns)
    assert caught.value.code == "context_length_exceeded"
    ask(turns, truncation="auto", max_output_tokens=1)
    assert "xx" not in script.prompts[-1]
