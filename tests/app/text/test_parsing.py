import json
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.vocabularies import texts, tool

from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece, ToolCall
from mlx_run.app.text.dialects.known import PLAIN
from mlx_run.app.text.replies.parsing import Expected, ReplyParser
from mlx_run.app.text.replies.reading import reply_reader

TOOLS = [
    tool("now"),
    tool(
        "f",
        text={"type": "string"},
        count={"type": "integer"},
        flag={"type": "boolean"},
        maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
        choice={"enum": ["1", "2"]},
        alias={"$ref": "#/properties/text"},
        loop={"$ref": "#/properties/loop"},
    ),
]


CHAT = Expected(is_chat=True, is_past_reasoning=False)


def run(parser, ids):
    piece = Piece.joined([*map(parser.feed, ids), parser.finish(whole=True)])
    return piece.reasoning, piece.text, list(piece.tool_calls)


def parse_cut(data, cuts, prompt="", chat=True, tools=None, stop=()):
    parts = [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)])]
    tokenizer = SimpleNamespace(
        token_bytes=parts.__getitem__,
        decode=lambda _: prompt,
        control_ids=(),
        adds_space=False,
        has_template=chat,
        dialect=PLAIN,
    )
    parser, _ = reply_reader(tokenizer, [], Options(stop=stop), 0, ChatOptions(tools))
    return *run(parser, range(len(parts))), parser.stop_string


def parse(text, **options):
    """Also checks that it makes no difference where the tokens are cut."""
    data = text.encode()
    whole = parse_cut(data, [], **options)
    for cuts in [range(len(data)), *([cut] for cut in range(len(data)))]:
        assert parse_cut(data, cuts, **options) == whole
    return whole


@given(texts)
def test_text_comes_through_whole(tokenizer, text):
    ids = tokenizer.encode(text)
    assert run(ReplyParser(tokenizer, CHAT), ids) == ("", text, [])


def test_split_characters_and_a_cut_in_mid_character(tokenizer):
    ids = tokenizer.encode_continuation("ď🙂")
    assert len(ids) == 6
    parser = ReplyParser(tokenizer, Expected())
    assert [parser.feed(token).text for token in ids] == ["", "ď", "", "", "", "🙂"]
    assert run(ReplyParser(tokenizer, Expected()), ids[:-1])[1] == "ď"


def test_sentencepiece_keeps_its_space_only_in_a_continuation(phi):
    assert run(ReplyParser(phi, Expected()), phi.encode("the json"))[1] == " the json"
    assert run(ReplyParser(phi, CHAT), phi.encode("the json"))[1] == "the json"


def test_control_tokens_are_not_shown(chatml):
    assert run(ReplyParser(chatml, Expected()), chatml.encode_prompt("a<|im_start|>b<|im_end|>"))[1] == "ab"


@pytest.mark.parametrize(
    ("text", "stop", "shown", "hit"),
    [
        ("alpha beta gamma delta", ["beta gamma"], "alpha ", "beta gamma"),
        ("alpha beta gam", ["beta gamma"], "alpha beta gam", None),
        ("aaab", ["aab"], "a", "aab"),
        ("abcd", ["abcd", "bc"], "a", "bc"),
        ("a🙂b", ["", "🙂"], "a", "🙂"),
    ],
)
def test_stop_strings(text, stop, shown, hit):
    assert parse(text, stop=stop) == ("", shown, [], hit)


@settings(max_examples=200)
@given(st.text("ab ", max_size=12), st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3))
def test_a_reply_ends_where_a_stop_string_is_first_complete(text, stop):
    ends = (text[:end] for end in range(len(text) + 1) if text[:end].endswith(tuple(stop)))
    head = next(ends, None)
    expected = text if head is None else min((head.removesuffix(string) for string in stop), key=len)
    assert parse(text, stop=stop)[1] == expected


def test_text_is_held_back_only_while_it_may_be_a_stop_string(chatml):
    parser = ReplyParser(chatml, CHAT, ["qqz"])
    assert [parser.feed(*chatml.encode(letter)).text for letter in "xqqqx"] == ["x", "", "", "q", "qqx"]


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "answer"),
    [
        ("<think>", "a</think>b", "a", "b"),
        ("<think>\n", "a\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("<think>", "a</thi", "a</thi", ""),
        ("", "\n<think>\na\n</think>\n\nb</think>", "a", "b</think>"),
        ("", "<think></think>", "", ""),
        ("", " <thin", "", " <thin"),
        ("", "\n<b>", "", "\n<b>"),
        ("", "Write <think>a</think>", "", "Write <think>a</think>"),
        ("<think></think>", "b", "", "b"),
    ],
)
def test_reasoning(prompt, text, reasoning, answer):
    assert parse(text, prompt=prompt)[:2] == (reasoning, answer)
    assert parse(text, prompt=prompt, chat=False)[:2] == ("", text)


def test_reasoning_opened_by_a_real_prompt(tokenizer):
    prompt = tokenizer.encode_prompt("a long prompt " * 9 + "<think>\n")
    parser, _ = reply_reader(tokenizer, prompt, Options(), tokenizer.size, ChatOptions())
    assert run(parser, tokenizer.encode("a</think>b")) == ("a", "b", [])


@pytest.mark.parametrize(
    ("stop", "shown", "hit"),
    [("<|im_start|>", "a", True), ("<|im_start|>b", "a", True), ("<|im_start|>c", "ab", False), ("|", "ab", False)],
)
def test_a_stop_string_may_spell_a_control_token(chatml, stop, shown, hit):
    parser = ReplyParser(chatml, CHAT, [stop])
    assert run(parser, chatml.encode_prompt("a<|im_start|>b"))[1] == shown
    assert parser.stop_string == (stop if hit else None)


def test_stop_strings_and_tool_calls_belong_to_the_answer():
    thought = "x. <tool_call>now</tool_call>"
    assert parse(f"<think>{thought}</think>y. z", stop=["."], tools=TOOLS) == (thought, "y", [], ".")


def glm(name, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        (glm("now"), "now", {}),
        (glm("f", text="123", count="123"), "f", {"text": "123", "count": 123}),
        (
            glm("f", text=' "a"\n', other='{"a": [1]}', word="a"),
            "f",
            {"text": ' "a"\n', "other": {"a": [1]}, "word": "a"},
        ),
        (glm("f", maybe="null", choice="1", alias="true"), "f", {"maybe": None, "choice": "1", "alias": "true"}),
        (glm("f", maybe="7", loop="7", count="NaN"), "f", {"maybe": "7", "loop": 7, "count": "NaN"}),
        ("<tool_call>f\n<arg_key>count</arg_key>\n<arg_value>1</arg_value>\n</tool_call>", "f", {"count": 1}),
        ('<tool_call>\n{"name": "f", "arguments": {"text": "é"}}\n</tool_call>', "f", {"text": "é"}),
        ('<tool_call>{"name": "f", "arguments": "{\\"count\\": 1}"}</tool_call>', "f", {"count": 1}),
        ('<tool_call>{"name": "now"}</tool_call>', "now", {}),
        (
            "<tool_call>\n<function=f>\n<parameter=text>\n1\n</parameter>\n<parameter=flag>\nTrue\n</parameter>\n"
            "</function>\n</tool_call>",
            "f",
            {"text": "1", "flag": True},
        ),
    ],
)
def test_tool_calls(text, name, arguments):
    assert parse(text, tools=TOOLS)[1:3] == ("", [ToolCall(name, arguments)])
    assert parse(text)[1:3] == (text, [])


def test_text_round_several_calls():
    text = f"Looking.\n\n{glm('now')}\n{glm('f', count=2)}\n"
    assert parse(text, tools=TOOLS)[1:3] == ("Looking.", [ToolCall("now", {}), ToolCall("f", {"count": 2})])


@pytest.mark.parametrize(
    "text",
    [
        glm("unknown"),
        "a <tool_call>now it is",
        "a <tool_c",
        "a\n<tool_call></tool_call> b\n",
        "<tool_call>f<arg_key>text</arg_key></tool_call>",
        "<tool_call>f<arg_key>text<arg_value>a</arg_value></tool_call>",
        '<tool_call>{"name": "f", "arguments": {</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": ["f"]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"count": 1e999}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"text": "\\ud800"}}</tool_call>',
        "<tool_call><function=f><parameter=text>a</function></tool_call>",
    ],
)
def test_a_malformed_call_is_returned_as_text(text):
    assert parse(text, tools=TOOLS)[1:3] == (text, [])


@given(texts, st.integers())
def test_any_string_survives_a_call(text, count):
    expected = [ToolCall("f", {"text": text, "count": count})]
    qwen = f"<tool_call>{json.dumps({'name': 'f', 'arguments': expected[0].arguments})}</tool_call>"
    for written in (glm("f", text=text, count=count), qwen):
        data = written.encode()
        assert parse_cut(data, range(len(data)), tools=TOOLS)[2] == expected


@settings(max_examples=100)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", "now", "<", " ", "\n", "."])))
@example(["</think>", ".", " "])
def test_the_cuts_between_tokens_never_matter(fragments):
    data, options = "".join(fragments).encode(), {"tools": TOOLS, "stop": [".."]}
    assert parse_cut(data, range(len(data)), **options) == parse_cut(data, [], **options)
