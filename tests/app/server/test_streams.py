"""What the streams of all the APIs have in common."""

import json

import pytest
from support.server import events, wait_until

from mlx_run.app.api.model import Model
from mlx_run.app.server.apis import answer
from mlx_run.app.server.work import worker
from mlx_run.app.server.work.ticket import Ticket

HELLO = [{"role": "user", "content": "Hello"}]
NOTE = {"type": "object", "properties": {"text": {"type": "string"}}}
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "tools": [{"function": {"name": "note", "parameters": NOTE}}]},
    "/v1/messages": {"messages": HELLO, "tools": [{"name": "note", "input_schema": NOTE}]},
    "/v1/responses": {"input": HELLO, "tools": [{"type": "function", "name": "note", "parameters": NOTE}]},
    "/v1/completions": {"prompt": "Hello", "logprobs": 1},
    "/infill": {"input_prefix": "a", "input_suffix": "b"},
}


@pytest.mark.parametrize("path", BODIES)
def test_a_stream_is_never_silent_even_before_its_reply_starts(http, script, monkeypatch, path):
    heard, start = [], Model._start
    monkeypatch.setattr(answer, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(Model, "_start", lambda *a, **k: (wait_until(lambda: len(heard) > 4, 20), start(*a, **k))[1])
    script.say("Late")
    script.gate.clear()
    with http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        for line in response.iter_lines():
            heard += [line] * line.startswith("data: {")
            if len(heard) > 8:
                script.gate.set()
    assert len(heard) > 9
    assert '"error":{' not in "".join(heard)


def arguments_in(event):
    if event.get("choices"):
        return "".join(call["function"]["arguments"] for call in event["choices"][0]["delta"].get("tool_calls", ()))
    if event["type"] == "content_block_delta":
        return event["delta"].get("partial_json")
    return event["delta"] if event["type"] == "response.function_call_arguments.delta" else None


@pytest.mark.parametrize("path", list(BODIES)[:3])
def test_long_arguments_come_as_they_are_written(http, script, monkeypatch, path):
    monkeypatch.setattr(worker, "DELIVERY_SECONDS", 0)
    arguments, heard = {"text": 'a "long" note\n' * 30}, []
    count = script.say(f"<tool_call>\n{json.dumps({'name': 'note', 'arguments': arguments})}\n</tool_call>")
    collect = Ticket.collect

    def held_before_the_end(ticket, **options):
        wait_until(lambda: heard or ticket.reply.stats.reply_tokens < count - 60, 20)
        collect(ticket, **options)

    monkeypatch.setattr(Ticket, "collect", held_before_the_end)
    with http.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
        for line in response.iter_lines():
            heard += filter(None, [line.startswith("data: {") and arguments_in(json.loads(line[5:]))])
    assert len(heard) > 1
    assert json.loads("".join(heard)) == arguments


def test_a_call_that_breaks_off_is_not_one_to_run(http, script):
    script.say('<tool_call>\n{"name": "note", "arguments": {"text": "' + "a" * 300)
    chat, messages, responses = (
        events(http.post(path, json=BODIES[path] | {"stream": True})) for path in list(BODIES)[:3]
    )
    assert chat[-1]["choices"][0]["finish_reason"] == "stop"
    assert messages[-2]["delta"]["stop_reason"] == "end_turn"
    assert [item["status"] for item in responses[-1]["response"]["output"] if "call_id" in item] == ["incomplete"]
