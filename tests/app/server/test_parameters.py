"""A parameter is honoured, harmless, or a 400 that names it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlx_run.app.server.apis.chat_completions import ChatRequest
from mlx_run.app.server.apis.completions import CompletionRequest
from mlx_run.app.server.apis.infill import InfillRequest
from mlx_run.app.server.apis.messages import MessagesRequest

CHAT, TEXT, MESSAGES, INFILL = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/infill"
HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "Hello", "max_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    INFILL: {"input_prefix": "a", "input_suffix": "b", "n_predict": 1},
}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("path", "extra", "named"),
    [
        (CHAT, {"n": 2}, "`n`"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "dog"}}}}, "schema"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        (CHAT, {"tools": [TOOL], "response_format": {"type": "json_object"}}, "tools"),
        (CHAT, {"chat_template_kwargs": {"other": 1}}, "chat_template_kwargs.other"),
        (TEXT, {"echo": True}, "echo"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"prompt": ["a", "b"]}, "prompt"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [1], "suffix": "a"}, "suffix"),
        (MESSAGES, {"max_tokens": None}, "max_tokens"),
        (MESSAGES, {"container": "a"}, "container"),
        (MESSAGES, {"output_config": {"effort": "low"}}, "output_config.effort"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}]}, "messages"),
        (INFILL, {"mirostat": 2}, "mirostat"),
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


def test_openais_errors_carry_the_parameter(http):
    assert http.post(CHAT, json=BODIES[CHAT] | {"n": 2}).json()["error"]["param"] == "n"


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
WORDS = st.sampled_from(["type", "text", "role", "user", "content", "function", "name", "schema", "1", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("path", KINDS)
@settings(max_examples=100)
@given(data=st.data())
def test_no_value_is_a_server_error(http, path, data):
    name = data.draw(st.sampled_from(sorted(KINDS[path].model_fields.keys() - {"model"})))
    with http.stream("POST", path, json=BODIES[path] | {"stream": True, name: data.draw(VALUES)}) as response:
        assert response.status_code in (200, 400)
