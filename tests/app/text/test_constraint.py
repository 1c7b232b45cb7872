import gc
import json
import weakref
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema_rs import validate
from pydantic import BaseModel, Field
from support.dialects import CALLS, HARMONY, reader, speaking, template
from support.vocabularies import byte_level_keys, from_gguf, tool, user

from mlx_run.app.exchange.reply import Piece, ToolCall
from mlx_run.app.text.replies.constraint import Constraint
from mlx_run.app.text.replies.parsing import Expected
from mlx_run.app.text.schemas import checked_schema
from mlx_run.errors import InputError, SchemaError, UnsupportedError

SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "mood": {"enum": ["🙂", "<|im_end|>"]},
    },
    "required": ["the name", "age", "mood"],
    "additionalProperties": False,
}


def constrain(tokenizer, schema, **options):
    logit_count = options.pop("logit_count", tokenizer.size + 45)
    return Constraint(tokenizer, Expected(answer=checked_schema(schema), **options), logit_count)


def wander(tokenizer, constraint, seed=0):
    """The text of a model that picks any allowed token."""
    random, data = np.random.default_rng(seed), b""
    while (allowed := set(np.flatnonzero(constraint.allowed()).tolist())) != tokenizer.stop_ids:
        assert max(allowed) < tokenizer.size
        assert not allowed & tokenizer.control_ids
        token = int(random.choice(sorted(allowed)))
        constraint.advance(token)
        data += tokenizer.token_bytes(token)
        assert len(data) < 1000
    return data.decode()


@given(st.integers(0, 10**6))
def test_any_allowed_path_fits_the_schema_and_then_must_stop(tokenizer, seed):
    value = json.loads(wander(tokenizer, constrain(tokenizer, SCHEMA), seed))
    assert list(value) == SCHEMA["required"]
    assert len(value["the name"]) <= 5
    assert value["age"] in range(121)
    assert value["mood"] in ("🙂", "<|im_end|>")


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_ordinary_json_is_allowed(tokenizer, indent):
    constraint = constrain(tokenizer, {"type": "object"})
    text = json.dumps({"a": [1.5, None, {"b": "naïve <think>"}], "c": {}}, indent=indent, ensure_ascii=False)
    for token in tokenizer.encode_continuation(text):
        assert constraint.allowed()[token]
        constraint.advance(token)
    assert wander(tokenizer, constraint) == ""


def test_whitespace_is_bounded(chatml):
    constraint, (line, space) = constrain(chatml, {"type": "object"}), (chatml.encode(blank)[0] for blank in "\n ")
    for token in [*chatml.encode("{"), line, *[space] * 40]:
        constraint.advance(token)
    assert not constraint.allowed()[[line, space]].any()


def test_reasoning_is_free_but_cannot_end_the_reply(tokenizer):
    constraint = constrain(tokenizer, {"const": [1]}, in_reasoning=True, is_past_reasoning=False)
    for token in tokenizer.encode("any {thing</think>"):
        assert set(np.flatnonzero(~constraint.allowed()).tolist()) == tokenizer.stop_ids
        constraint.advance(token)
    assert json.loads(wander(tokenizer, constraint)) == [1]


def test_forced_text_that_the_tokenizer_would_normalise(tmp_path):
    tokenizer = from_gguf(tmp_path, byte_level_keys(), pre="qwen2")
    assert json.loads(wander(tokenizer, constrain(tokenizer, {"const": "e\u0301 e\u0301"}))) == "e\u0301 e\u0301"


@pytest.mark.parametrize("extra", [-3, 0, 45])
def test_one_flag_for_each_logit(chatml, extra):
    allowed = constrain(chatml, {}, logit_count=chatml.size + extra).allowed()
    assert (allowed.shape, allowed.dtype) == ((chatml.size + extra,), bool)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "klingon"},
        {"type": "string", "pattern": "("},
        {"$ref": "#/missing"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "urn:elsewhere"},
        {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(4000)} | {"4000": {}}},
        {"const": "a" * 10**6},
        {"const": object()},
        {"const": "\ud800"},
        [1],
    ],
)
def test_a_bad_schema_gives_one_line(chatml, schema):
    with pytest.raises(InputError, match=r"\AThe JSON schema cannot be used: .*\Z"):
        constrain(chatml, schema)


def test_a_model_without_a_stop_token(tmp_path):
    with pytest.raises(UnsupportedError, match="no stop token"):
        constrain(from_gguf(tmp_path, byte_level_keys({})), {})


def test_an_unloaded_tokenizer_is_freed(tmp_path):
    tokenizer = from_gguf(tmp_path, byte_level_keys())
    constrain(tokenizer, {})
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


def generate(tokenizer, wish, seed=0, **request):
    """The reply of a model that says `wish` as far as it may, and then any allowed token. It ends when it can."""
    (parser, constraint), random, pieces = reader(tokenizer, **request), np.random.default_rng(seed), []
    wanted, stop = tokenizer.encode_marker(wish), min(tokenizer.stop_ids)
    while not parser.done:
        allowed, token = constraint.allowed(), wanted.pop(0) if wanted else stop
        if allowed is not None and not allowed[token]:
            token, wanted = int(random.choice(np.flatnonzero(allowed))), []
        if token in tokenizer.stop_ids:
            break
        constraint.advance(token)
        pieces.append(parser.feed(token))
        assert len(pieces) < 2000
    piece = Piece.joined([*pieces, parser.finish(whole=True)])
    if error := parser.misfit():
        raise error
    return piece


def strict(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


BOOKING = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Cobh", "it's", "123"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "when": {"type": "string", "format": "uuid"},
        "crew": {"type": "array", "items": {"$ref": "#/$defs/hand"}, "minItems": 1, "maxItems": 2},
        "paid": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["port", "code", "crew"],
    "additionalProperties": False,
    "$defs": {"hand": {"type": "object", "properties": {"job": {"const": "cook"}}, "additionalProperties": False}},
}
DIALECTS = {form: template(form) for form in CALLS} | {"harmony": HARMONY}
LOW = {"type": "object", "properties": {"tide": {"const": "low"}}, "required": ["tide"], "additionalProperties": False}


@pytest.mark.parametrize("form", DIALECTS)
@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_any_allowed_path_through_a_required_call_is_read_as_a_valid_call(form, seed):
    tokenizer, tools = speaking(DIALECTS[form]), [strict("book", BOOKING), tool("other")]
    start, end = vars(tokenizer.dialect.reasoning).values()
    request = {"tools": tools, "tool_choice": {"function": {"name": "book"}}, "parallel_tool_calls": False}
    piece = generate(tokenizer, f"{start}Hm.{end}Lovely day.", seed, **request)
    (call,) = piece.tool_calls
    assert (piece.reasoning, piece.text, call.name) == ("Hm.", "", "book")
    validate(BOOKING, call.arguments, validate_formats=True)


def own_call(form, name, arguments):
    tokenizer = speaking(DIALECTS[form])
    call = {"role": "assistant", "tool_calls": [{"id": "a1", "function": {"name": name, "arguments": arguments}}]}
    return tokenizer.decode(tokenizer.encode_chat([user("Hi"), call])).split("assistant\n")[1].split("<|im_end|>")[0]


@pytest.mark.parametrize("form", CALLS)
def test_a_strict_tool_binds_only_its_own_calls(form):
    tokenizer, tools = speaking(DIALECTS[form]), [strict("tide", LOW), tool("note", text={"type": "string"})]
    assert generate(tokenizer, "No {call} <here>.", tools=tools).text == "No {call} <here>."
    free = {"text": "a <tool_call>f</tool_call> b", "more": [1, {"a": True}]}
    assert generate(tokenizer, own_call(form, "note", free), tools=tools).tool_calls == (ToolCall("note", free),)
    piece = generate(
        tokenizer, "See.\n" + own_call(form, "tide", {"tide": "out"}), tools=tools, parallel_tool_calls=False
    )
    assert (piece.text, piece.tool_calls) == ("See.", (ToolCall("tide", {"tide": "low"}),))


@pytest.mark.parametrize("form", CALLS)
def test_with_tools_and_a_schema_a_reply_is_a_call_or_an_answer_that_fits(form):
    tokenizer, request = speaking(DIALECTS[form]), {"tools": [tool("note", text={"type": "string"})], "schema": LOW}
    text = {"text": "a <tool_call>f</tool_call> b"}
    for more in ({}, {"tool_choice": "required"}):
        assert generate(tokenizer, own_call(form, "note", text), **request, **more).tool_calls == (
            ToolCall("note", text),
        )
    piece = generate(tokenizer, '<think>Mud.</think>\n\n{"tide": "out"}', **request)
    assert (piece.reasoning, json.loads(piece.text)) == ("Mud.", {"tide": "low"})


def test_under_a_schema_reasoning_opens_only_with_its_token():
    tokenizer = speaking(template(reasoning=("<|lane|>thought\n", "<|off|>"), prompt="{{ '<|off|>' if not thinking }}"))
    assert not reader(tokenizer, schema=LOW)[1].allowed()[tokenizer.encode("<")[0]]
    piece = generate(tokenizer, '<|lane|>thought\nMud.<|off|>{"tide": "out"}', schema=LOW)
    assert (piece.reasoning, json.loads(piece.text)) == ("Mud.", {"tide": "low"})


@pytest.mark.parametrize(("form", "tag"), [("key tags", "</v>"), ("line tags", "\n</parameter>\n")])
def test_under_a_strict_tool_a_value_may_quote_its_closing_tag(form, tag):
    free, tools = {"text": f"a {tag} b{tag}c"}, [strict("note", {"properties": {"text": {"type": "string"}}})]
    piece = generate(speaking(DIALECTS[form]), own_call(form, "note", free), tools=tools)
    assert (piece.text, piece.tool_calls) == ("", (ToolCall("note", free),))


@pytest.mark.parametrize(
    ("opening", "between", "closing"), [("[USE][", ", ", "]"), ("<use>", "</use>\n<use>", "</use>")]
)
def test_calls_that_a_template_runs_together_are_parted_as_a_model_parts_them(opening, between, closing):
    call = '{"name": "tide", "arguments": {"tide": "low"}}'
    each = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    loop = "{% for c in m.tool_calls %}" + each + "{% endfor %}"
    tokenizer = speaking(template("{% if m.tool_calls %}" + opening + loop + closing + "{% endif %}"))
    piece = generate(tokenizer, opening + call + between + call + closing, tools=[strict("tide", LOW)], schema=LOW)
    assert (piece.text, len(piece.tool_calls)) == ("", 2)


def test_a_schema_holds_for_the_final_channel():
    piece = generate(speaking(HARMONY), "<|channel|>analysis<|message|>Mud.<|end|><|start|>assistant Out.", schema=LOW)
    assert (piece.reasoning, json.loads(piece.text)) == ("Mud.", {"tide": "low"})


def test_a_continued_message_is_the_start_of_the_json():
    tokenizer, messages = speaking(template()), [user("Hi"), {"role": "assistant", "content": '{"ti'}]
    assert json.loads('{"ti' + generate(tokenizer, "", messages=messages, schema=LOW).text) == {"tide": "low"}
    with pytest.raises(InputError, match="not the start"):
        reader(tokenizer, messages, schema={"type": "array"})


@pytest.mark.parametrize(
    ("schema", "wish"),
    [
        ({"enum": [1234567890123456789, 1234567890123456790]}, "1234567890123456768"),
        ({"type": "string", "pattern": r"^[^\\]{1,6}$"}, r'"a\\"'),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "a": 2}'),
        ({"type": "array", "uniqueItems": True}, "[1, 1]"),
        ({"type": "string", "format": "time"}, '"13:34:60Z"'),
        ({"type": "string", "pattern": "^(?!a)"}, '"ab"'),
    ],
)
def test_what_the_grammar_lets_through_is_an_error(schema, wish):
    with pytest.raises(SchemaError, match=r"\AThe reply does not fit its schema: .*\Z"):
        generate(speaking(template()), wish, schema=schema)


def test_an_integer_that_no_double_holds_can_be_written():
    number = "1234567890123456789"
    assert generate(speaking(template()), number, schema={"enum": [int(number), 1]}).text == number


def test_a_strict_call_that_does_not_fit_is_never_passed_on():
    tokenizer, tools = speaking(template()), [strict("pick", {"properties": {"set": {"uniqueItems": True}}})]
    parser = reader(tokenizer, tools=tools)[0]
    pieces = list(map(parser.feed, tokenizer.encode(own_call("tagged json", "pick", {"set": [1, 1]}))))
    assert (Piece.joined(pieces), parser.done) == (Piece(), True)
    assert "call of pick does not fit its schema: at set" in str(parser.misfit())


class Order(BaseModel):
    tags: set[int]
    where: Path
    stock: dict[Literal["a", "b"], int]
    serial: int = Field(ge=-(2**63), le=2**63 - 1, json_schema_extra={"format": "int64"})


@pytest.mark.parametrize("form", ["tagged json", "line tags", "marked strings", "keywords"])
def test_schemas_that_libraries_write_are_taken(form):
    tokenizer, schema = speaking(DIALECTS[form]), Order.model_json_schema()
    order = {"tags": [1, 2], "where": "a/b", "stock": {"b": 1}, "serial": 2**62}
    assert json.loads(generate(tokenizer, json.dumps(order), schema=schema).text) == order
    (call,) = generate(tokenizer, own_call(form, "order", order), tools=[strict("order", schema)]).tool_calls
    assert call.arguments == order


@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_reasoning_is_closed_at_its_budget(budget, prompt):
    tokenizer = speaking(template(prompt=prompt))
    piece = generate(tokenizer, "<think>".removeprefix(prompt) + "q" * 20, reasoning_budget=budget, schema={"const": 7})
    assert (piece.reasoning, piece.text) == ("q" * budget, "7")


@pytest.mark.parametrize("form", ["tagged json", "line tags", "marked strings"])
@pytest.mark.parametrize("asked", [{}, {"tool_choice": "required"}, {"reasoning_budget": 2}])
def test_the_masks_along_a_draft_are_those_of_one_token_at_a_time(form, asked):
    tokenizer, tools = speaking(DIALECTS[form]), [strict("note", {"properties": {"text": {"type": "string"}}})]
    ids = tokenizer.encode_marker("<think>qq</think>" + own_call(form, "note", {"text": "the json"}))
    drafting, stepping = (reader(tokenizer, tools=tools, **asked)[1] for _ in range(2))
    expected, longest = [], 0
    for token in ids:
        expected.append(stepping.allowed())
        stepping.advance(token)
    for place, token in enumerate(ids):
        drafting.along(ids[place : place + place % 2] + [0] * (place % 3 == 0))
        masks = drafting.along(ids[place : min(place + 4, len(ids) - 1)])
        assert all(map(np.array_equal, masks, expected[place:]))
        longest = max(longest, sum(mask is not None for mask in masks))
        drafting.advance(token)
    assert longest == 5


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {str(n): {} for n in range(20_000)}},
        {"properties": {str(n): {} for n in range(1_500)}},
        {"$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(300)} | {"300": {}}}
        | {"properties": {"a": {"$ref": "#/$defs/0"}}},
    ],
    ids=["too wide to spell out", "wide", "deep"],
)
def test_a_large_schema_does_not_overflow_a_stack(parameters):
    assert reader(speaking(DIALECTS["marked strings"]), tools=[strict("f", parameters)])[1].allowed() is None


def test_a_token_cannot_carry_a_call_past_its_opening():
    tokenizer, tools = speaking(HARMONY), [strict("tide", LOW)]
    constraint = reader(tokenizer, tools=tools)[1]
    for token in tokenizer.encode_marker(" to=functions"):
        constraint.advance(token)
    dots = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
    allowed = constraint.allowed()
    banned = {data for data, token in dots.items() if not allowed[token]}
    assert banned == {data for data in dots if data.startswith(b".") and data != b"."} != set()


def test_under_a_strict_tool_a_closing_tag_may_share_the_values_line():
    text = "<tool_call>\n<function=note>\n<parameter=text>\na</parameter>\n</function>\n</tool_call>"
    piece = generate(speaking(DIALECTS["line tags"]), text, tools=[strict("note", {"properties": {"text": {}}})])
    assert (piece.text, piece.tool_calls) == ("", (ToolCall("note", {"text": "a"}),))
