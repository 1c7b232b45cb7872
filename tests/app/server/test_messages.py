"""Anthropic's API."""

import json

import anthropic
import pytest
from support.server import events

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
CALL = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, claude):
    def ask(messages=HELLO, max_tokens=500, **options):
        if request.param == "whole":
            return claude.messages.create(model="tiny", messages=messages, max_tokens=max_tokens, **options)
        with claude.messages.stream(model="tiny", messages=messages, max_tokens=max_tokens, **options) as stream:
            return stream.get_final_message()

    return ask


def test_reply_and_usage_are_the_python_apis(ask, claude, reference):
    expected = reference.chat([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=20, temperature=0)
    for _ in range(2):
        message = ask(system="Be brief.", max_tokens=20, extra_body={"temperature": 0})
    assert [block.text for block in message.content] == [expected.text]
    usage = message.usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.stats.prompt_tokens
    assert usage.output_tokens == len(expected.tokens)
    count = claude.messages.count_tokens(model="tiny", system="Be brief.", messages=HELLO)
    assert count.input_tokens == expected.stats.prompt_tokens


@pytest.mark.parametrize(
    ("options", "text", "reason", "sequence"),
    [
        ({}, "alpha beta", "end_turn", None),
        ({"stop_sequences": ["beta"]}, "alpha ", "stop_sequence", "beta"),
        ({"max_tokens": 2}, "al", "max_tokens", None),
        ({"messages": [{"role": "user", "content": "x" * 2026}]}, "alp", "model_context_window_exceeded", None),
    ],
)
def test_endings(ask, script, options, text, reason, sequence):
    script.say("alpha beta")
    message = ask(**options)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_a_round_of_thinking_and_tool_use(ask, script):
    script.say(f"Hm</think>Looking.{CALL}{CALL}")
    message = ask(tools=TOOLS, thinking=THINKING)
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm", "Looking.", "tool_use")
    assert (first.name, first.input, second.input) == ("weather", {"city": "Oslo"}, {"city": "Oslo"})

    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "Lost", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    ask([*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}], tools=TOOLS)
    assert script.prompts[-1].endswith(
        "<|im_start|>assistant\n<think>Hm</think>"
        'Looking.[weather {"city": "Oslo"}][weather {"city": "Oslo"}]<|im_end|>\n'
        f"<|im_start|>tool {first.id}\nRain<|im_end|>\n<|im_start|>tool {second.id}\nError: Lost<|im_end|>\n"
        "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n"
    )


def test_each_block_is_opened_and_closed_once(http, script):
    script.say(f"Hm</think>Looking.{CALL}")
    body = {"messages": HELLO, "max_tokens": 500, "tools": TOOLS, "thinking": THINKING, "stream": True}
    frames = [(e["type"], e.get("index")) for e in events(http.post("/v1/messages", json=body))]
    blocks = [(f"content_block_{edge}", index) for index in range(3) for edge in ("start", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [frame for frame in frames if frame[0] != "content_block_delta"] == expected


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_call(ask, choice):
    [block] = ask(tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True}).content
    assert block.name == "weather"
    assert block.input in ({"city": "Oslo"}, {"city": "Lima"})


def test_json_schema(ask):
    [block] = ask(output_config={"format": {"type": "json_schema", "schema": CITY}}).content
    assert json.loads(block.text) in ({"city": "Oslo"}, {"city": "Lima"})


def test_overflow_is_refused_but_can_be_counted(ask, claude):
    long = [{"role": "user", "content": "x" * 3000}]
    count = claude.messages.count_tokens(model="tiny", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=rf"{count}.*2048") as caught:
        ask(long)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_models(claude, machine):
    assert [model.id for model in claude.models.list()] == ["tiny"]
    assert claude.messages.create(model="claude-haiku-4-5", messages=HELLO, max_tokens=1).model == "tiny"
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.create(model="./absent", messages=HELLO, max_tokens=1)
    assert caught.value.body["error"]["type"] == "not_found_error"


def test_claude_codes_changing_first_block_does_not_reach_the_prompt(ask, script):
    for checksum in ("1a", "2b"):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={checksum};"
        ask(system=[{"type": "text", "text": text} for text in (header, "Be brief.")], max_tokens=1)
    ask(system=header, max_tokens=1)
    ask(system="Be brief.", max_tokens=1)
    first, second, bare, plain = script.prompts
    assert first == second == plain
    assert "system" not in bare


def test_an_image_in_a_result_becomes_a_line(ask, script):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cGl4ZWxz"}}
    call = {"type": "tool_use", "id": "t1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "Map"}, image]}
    sealed = {"type": "redacted_thinking", "data": "c2VhbGVk"}
    ask([*HELLO, {"role": "assistant", "content": [sealed, call]}, {"role": "user", "content": [result]}], max_tokens=1)
    [prompt] = script.prompts
    assert "Map\n[" in prompt and "cannot see" in prompt
    assert "cGl4ZWxz" not in prompt and "c2VhbGVk" not in prompt
