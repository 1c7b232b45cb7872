"""A parameter is honoured or ignored. One that is wrong, or that must not be ignored, is a 400 that names it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.server import client_for, running_server

from mlx_run.app.server.apis.chat_completions import ChatRequest
from mlx_run.app.server.apis.completions import CompletionRequest
from mlx_run.app.server.apis.infill import InfillRequest
from mlx_run.app.server.apis.messages import MessagesRequest
from mlx_run.app.server.apis.responses import ResponsesRequest

CHAT, TEXT, MESSAGES, INFILL = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/infill"
RESPONSES = "/v1/responses"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "Hello", "max_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    RESPONSES: {"input": "Hello", "max_output_tokens": 1},
    INFILL: {"input_prefix": "a", "input_suffix": "b", "n_predict": 1},
}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("path", "extra", "named"),
    [
        (CHAT, {"n": 0}, "`n`"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"guided_regex": "a"}, "guided_regex"),
        (CHAT, {"max_completion_tokens": "many"}, "max_completion_tokens"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "wizard"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "dog"}}}}, "schema"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [1], "suffix": "a"}, "suffix"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (RESPONSES, {"conversation": "conv_1"}, "whole history"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        (RESPONSES, {"input": HELLO * 20_001}, "20,000 messages"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "a", "tools": [{"name": "f"}] * 2001}]}, "`tools`"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        (INFILL, {"grammar": "root ::= x"}, "grammar"),
    ],
)
def test_refused_by_name(http, path, extra, named):
    response = http.post(path, json=BODIES[path] | extra)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (CHAT, {"n": 1, "store": False, "user": "u", "audio": None, "modalities": ["text"], "metadata": {"a": "b"}}),
        (CHAT, {"tools": [], "tool_choice": "auto", "stop": [], "response_format": {"type": "text"}, "model": ""}),
        (TEXT, {"n": 1, "best_of": 1, "echo": False, "suffix": "", "logprobs": None, "logit_bias": {}}),
        (MESSAGES, {"metadata": {"user_id": "u"}, "service_tier": "auto", "thinking": {"type": "disabled"}}),
        (INFILL, {"cache_prompt": True, "mirostat": 0, "n_indent": 0, "id_slot": -1, "input_extra": []}),
    ],
)
def test_harmless_values_pass(http, path, extra):
    assert http.post(path, json=BODIES[path] | extra).status_code == 200


@pytest.mark.parametrize("path", BODIES)
def test_an_unknown_field_is_ignored_and_logged_once(http, logged, path):
    name = f"next_release_{path}"
    assert [http.post(path, json=BODIES[path] | {name: {"a": 1}}).status_code for _ in range(2)] == [200, 200]
    assert sum(name in line for line in logged()) == 1


@pytest.mark.parametrize(
    ("path", "tools"),
    [
        (CHAT, [{"type": "web_search"}, TOOL]),
        (MESSAGES, [{"type": "web_search_20250305", "name": "web_search"}, {"name": "f", "input_schema": {}}]),
        (RESPONSES, [{"type": "web_search"}, {"type": "function", "name": "f"}]),
    ],
)
def test_hosted_tools_are_left_out(http, script, path, tools):
    http.post(path, json=BODIES[path] | {"tools": tools}).raise_for_status()
    assert script.prompts[0].startswith("tools: f\n")


def test_stored_history_is_refused_as_its_clients_expect(http):
    thread = http.post(MESSAGES, json=BODIES[MESSAGES] | {"thread": {"type": "create"}})
    assert (thread.status_code, thread.json()["error"]["details"]) == (
        400,
        {"error_code": "thread_unsupported_request"},
    )
    error = http.post(RESPONSES, json=BODIES[RESPONSES] | {"previous_response_id": "resp_1"}).json()["error"]
    assert (error["param"], error["code"]) == ("previous_response_id", "previous_response_not_found")


@pytest.mark.parametrize("path", BODIES)
def test_an_overflow_has_the_wording_that_clients_know(http, path):
    long = "x" * 3000
    body = BODIES[path] | {"messages": [{"role": "user", "content": long}], "prompt": long, "input": long}
    response = http.post(path, json=body | ({"prompt": None} if path == RESPONSES else {}))
    assert response.status_code == 400
    wording = r"prompt is too long: 30\d\d tokens > 2048 maximum. This model's maximum context length is 2048 tokens."
    assert re.fullmatch(wording, response.json()["error"]["message"])


def test_the_servers_defaults_stand_where_a_request_gives_none(tiny, reference):
    with (
        running_server(tiny, dtype="float32", sampling={"max_tokens": 5, "seed": 3}) as server,
        client_for(server) as http,
    ):
        for own in ({}, {"max_tokens": 9}, {"seed": 4}):
            expected = reference.generate("a", **{"max_tokens": 5, "seed": 3} | own).text
            assert http.post(TEXT, json={"prompt": "a"} | own).json()["choices"][0]["text"] == expected


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(http, script, logged):
    script.say("sequel")
    secret = [{"role": "user", "content": "private"}]
    schema = {"type": "json_object", "schema": {"type": "private"}}
    bodies = [{}, {"stream": True}, {"stop": ["private", ""]}, {"messages": [{"role": "private"}]}]
    for body in [*bodies, {"response_format": schema}, {"messages": secret * 400}]:
        http.post(f"{CHAT}?private", json={"messages": secret} | body)
    http.get("/health")
    lines = logged(6)
    figures = r"tiny, \d+ prompt tokens \((\d+) cached\) in [\d.]+ s, \d+ reply tokens at [\d.]+ tok/s"
    assert int(re.fullmatch(f"POST {CHAT} 200 {figures}", lines[1])[1]) > 0
    assert [line.split()[2].strip(":") for line in lines] == ["200"] * 2 + ["400"] * 4
    assert "`stop`" in lines[2] and "role" in lines[3] and "schema" in lines[4] and "too long" in lines[5]
    assert not re.search("private|sequel", "".join(lines))


def test_openais_errors_carry_the_parameter(http):
    assert http.post(CHAT, json=BODIES[CHAT] | {"n": 0}).json()["error"]["param"] == "n"


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"prompt": "a', b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 100_000],
    ids=["empty", "list", "cut", "not UTF-8", "surrogate", "NaN", "deep"],
)
def test_a_body_that_is_no_json_object(http, body):
    response = http.post(TEXT, content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


def test_a_body_may_come_from_a_file_with_a_byte_order_mark(http):
    assert http.post(TEXT, content=json.dumps(BODIES[TEXT]).encode("utf-8-sig")).status_code == 200


def test_unknown_paths_and_methods_get_json(http):
    error = http.get("/v1/embeddings").json()["error"]
    assert (error["type"], CHAT in error["message"]) == ("not_found_error", True)
    response = http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


KINDS = {CHAT: ChatRequest, TEXT: CompletionRequest, MESSAGES: MessagesRequest, INFILL: InfillRequest}
KINDS[RESPONSES] = ResponsesRequest
WORDS = st.sampled_from(["type", "text", "role", "user", "content", "function", "name", "schema", "1", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("path", KINDS)
@settings(max_examples=80)
@given(data=st.data())
def test_no_value_is_a_server_error(http, path, data):
    name = data.draw(st.sampled_from(sorted(KINDS[path].known() - {"model", "n"})))
    with http.stream("POST", path, json=BODIES[path] | {"stream": True, name: data.draw(VALUES)}) as response:
        assert response.status_code in (200, 400)
