"""What a template writes is read back, in the dialect that is derived from it."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import CALLS, HARMONY, bytewise, reader, run, speaking, template
from support.vocabularies import texts, tool, user

from mlx_run.app.exchange.reply import ToolCall
from mlx_run.app.text.prompts.renderer import compiled

TYPES = {"text": "string", "count": "integer", "flag": "boolean", "list": "array", "map": "object"}
TOOLS = [tool(name, **{key: {"type": kind} for key, kind in TYPES.items()}) for name in ("save", "save_all")]

strings = texts | st.sampled_from(["0640", "null", "a\\n'b\"", "</tool_call>", "x </parameter> y", "<tool_call>save"])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("a'\"\\é]}"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "b c"]), inner, max_size=2),
    max_leaves=3,
)
optional = {"text": strings, "count": st.integers(), "flag": st.booleans(), "list": st.lists(values, max_size=2)}
arguments = st.fixed_dictionaries({}, optional=optional | {"map": st.dictionaries(st.just("k"), values)})
calls = st.lists(st.builds(ToolCall, st.sampled_from(["save", "save_all"]), arguments), min_size=1, max_size=3)


def written(source, calls, **message):
    """The assistant's turn as Jinja itself renders it."""
    given = [{"id": f"id{n}", "function": vars(call)} for n, call in enumerate(calls)]
    text = compiled(source).render(messages=[{"role": "assistant", "content": "", "tool_calls": given, **message}])
    return text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>")


def read(tokenizer, text, **options):
    """Also checks that the cuts between tokens make no difference, and that the parts join to the calls."""
    ids = tokenizer.encode_marker(text)
    one, other = (run(reader(tokenizer, **options)[0], cut) for cut in (ids, bytewise(tokenizer, ids)))
    assert one == other
    assert [ToolCall(part.name, json.loads(part.arguments)) for part in one.call_parts if part.last] == [
        *one.tool_calls
    ]
    return one.reasoning, one.text, list(one.tool_calls)


@pytest.mark.parametrize("form", CALLS)
@settings(max_examples=15)
@given(calls, st.booleans(), st.sampled_from(["", "Looking.\n"]), st.sampled_from(["", "Why not?"]))
def test_calls_come_back_as_they_were_written(form, calls, controls, content, reasoning):
    source = template(form, ("[PONDER]", "[/PONDER]"))
    text = written(source, calls, content=content, reasoning_content=reasoning)
    assert read(speaking(source, controls), text, tools=TOOLS) == (reasoning, content.strip(), calls)


@pytest.mark.parametrize(
    ("markers", "prompt"),
    [
        (("<muse>\n", "\n</muse>\n\n"), ""),
        (("<|muse|>", "<|done|>"), "<|muse|>"),
        (("<|lane|>thought\n", "<|off|>"), ""),
        (("My thoughts: ", "\nMy answer: "), ""),
    ],
)
def test_reasoning_is_set_apart_whatever_marks_it(markers, prompt):
    tokenizer = speaking(template(reasoning=markers, prompt=prompt))
    assert tokenizer.reasons
    assert read(tokenizer, f"{markers[0]}a b{markers[1]}c".removeprefix(prompt)) == ("a b", "c", [])


def test_reasoning_that_the_template_only_strips():
    source = template(reasoning=("", ""), prompt="<thought>\n").replace(
        "m.content", "m.content.split('</thought>')[-1]"
    )
    assert read(speaking(source.replace("m.reasoning_content", "false")), "a</thought>b") == ("a", "b", [])


def test_a_control_token_opens_reasoning_anywhere_but_its_spelling_does_not():
    source, text = template(reasoning=("[PONDER]", "[/PONDER]")), "a[PONDER]b[/PONDER]c"
    assert read(speaking(source), text) == ("b", "ac", [])
    assert read(speaking(source, False), text) == ("", text, [])


def test_a_marker_that_repeats_the_prompts_is_dropped():
    tokenizer = speaking(template(prompt="<think>"))
    assert read(tokenizer, "<think>a</think>b") == ("a", "b", [])
    assert read(tokenizer, "</think>b", think=False) == ("", "b", [])


SAVE = [ToolCall("save", {"count": 1})]


@pytest.mark.parametrize(
    ("text", "answer", "calls"),
    [
        ("<|channel|>final<|message|>Yes.", "Yes.", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", []),
        (' to=functions.save<|channel|>commentary json<|message|>{"count": 1}', "", SAVE),
        ('<|channel|>commentary to=functions.save <|constrain|>json<|message|>{"count":1}', "", SAVE),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.save<|message|>{"count":1}',
            "Wait.",
            SAVE,
        ),
    ],
)
def test_harmony(text, answer, calls):
    tokenizer, thought = speaking(HARMONY), "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert read(tokenizer, text, tools=TOOLS) == ("", answer, calls)
    assert read(tokenizer, thought + text, tools=TOOLS) == ("Hm.", answer, calls)


@pytest.mark.parametrize(
    ("sign", "text"),
    [
        ("<|tool_call|>", '<|tool_call|>[{"name": "save", "arguments": {"count": 1}}]'),
        ("<|tool_call|>", '<tool_call>[{"name": "save", "arguments": {"count": 1}}]'),
        (
            "<|/tool|><|tool_call|><|/tool_call|>",
            '<|tool_call|>[{"name":"save","arguments":{"count":1}}]<|/tool_call|>',
        ),
        ("<|tool_call|>", '<tool_call>{"name": "save", "arguments": {"count": 1}}</tool_call>'),
        ("<|tool_call_start|>", "<|tool_call_start|>[save(count=1)]<|tool_call_end|>"),
        ("<|tool_call_start|>", '<|tool_call_start|>[{"name": "save", "arguments": {"count": 1}}]<|tool_call_end|>'),
    ],
)
def test_a_form_that_the_template_never_writes(sign, text):
    assert read(speaking(template("{# " + sign + " #}")), text, tools=TOOLS) == ("", "", SAVE)


def line_call(body, opening="<tool_call>\n", closing="\n</function>\n</tool_call>"):
    return f"{opening}<function=save>\n{body}{closing}"


COUNT = "<parameter=count>\n1\n</parameter>"
JSON = '{"name": "save", "arguments": {"count": 1}}'


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        ("line tags", line_call(COUNT, opening=""), {"count": 1}),
        ("line tags", line_call(COUNT, closing=""), {"count": 1}),
        ("line tags", line_call("<parameter=count>1</parameter>"), {"count": 1}),
        ("line tags", line_call("<parameter=text>\na\n<parameter=count>\n1"), {"text": "a", "count": 1}),
        ("line tags", line_call("<parameter=list>\n['a', True, None]\n</parameter>"), {"list": ["a", True, None]}),
        (
            "line tags",
            line_call("<parameter=text>\na </parameter></function> b\n</parameter>"),
            {"text": "a </parameter></function> b"},
        ),
        ("line tags", f"<tool_call>{JSON}</tool_call>", {"count": 1}),
        ("tagged json", f"{JSON}\n</tool_call>", {"count": 1}),
        ("tagged json", f"<tool_call>{JSON}", {"count": 1}),
        ("tagged json", f"<tool_call>{JSON[:-1]}</tool_call>", {"count": 1}),
        ("tagged json", f"<tool_call>{JSON}}}</tool_call>", {"count": 1}),
        ("tagged json", "<tool_call>{'arguments': {'flag': True,}, 'name': 'save'}</tool_call>", {"flag": True}),
        ("tagged json", f'<tool_call>{{"type": "function", "function": {JSON}}}</tool_call>', {"count": 1}),
        (
            "tagged json",
            '<tool_call>{"name": "save", "arguments": {"text": "\\d\n\\ud83d\\ude42"}}',
            {"text": "\\d\n🙂"},
        ),
        ("keywords", "<|use|>[save(text='it's ('a', 'b')', count=1)]<|used|>", {"text": "it's ('a', 'b')", "count": 1}),
        ("name and json", '<|use|>save<|with|>{"count": 1}', {"count": 1}),
        ("name and json", 'save:0<|with|>{"count": 1}<|used|>', {"count": 1}),
        ("marked strings", "call:save{count:1}<|used|>", {"count": 1}),
        ("key tags", "save<k>count</k><v>1</v></tool_call>", {"count": 1}),
        ("marked strings", "<|use|>save{count:1}<|used|>", {"count": 1}),
        ("bare json", "[save(count=1)]", {"count": 1}),
        ("tagged json", f"<tool_call>{{{JSON}}}</tool_call>", {"count": 1}),
        ("keywords", '<|use|>[save(text="""a "b"\n""")]<|used|>', {"text": 'a "b"\n'}),
    ],
)
def test_slips_are_forgiven(form, text, arguments):
    assert read(speaking(template(form)), f"See.\n\n{text}", tools=TOOLS) == ("", "See.", [ToolCall("save", arguments)])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("bare json", '{"name": "Kinsale", "parameters": {"count": 4}}'),
        ("bare json", f"Write {JSON}"),
        ("tagged json", JSON),
        ("tagged json", f"```json\n{JSON}\n```"),
        ("tagged json", f'<tool_call>{{"name": "other", "arguments": {JSON}}}</tool_call>'),
        ("tagged json", '<tool_call>{"name": "save", "count": 1}</tool_call>'),
        ("keywords", "[save(count=1)] would do it."),
        ("bare json", "[save(count=1)] would do it."),
        ("marked strings", "Write call:save{count:1}"),
        ("key tags", "Either\nsave\nor\nsave_all"),
        ("line tags", "Use <tool_call> and <function=save_it>."),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    assert read(speaking(template(form)), text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize("text", ['save[ARGS]{"count": 1}', '[TOOL_CALLS]save{"count": 1}', f"[TOOL_CALLS][{JSON}]"])
def test_a_call_may_follow_a_sentence_in_a_relatives_form_or_with_no_opening(text):
    call = "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    tokenizer = speaking(template("{% for c in m.tool_calls %}" + call + "{% endfor %}"))
    assert read(tokenizer, "I save. See." + text, tools=TOOLS) == ("", "I save. See.", SAVE)


@pytest.mark.parametrize("end", ["", "<|end|>", "<|start|>assistant"])
def test_the_final_channel_ends_reasoning(end):
    text = f"<|channel|>analysis<|message|>Hm.{end}<|channel|>final<|message|>Yes."
    assert read(speaking(HARMONY), text) == ("Hm.", "Yes.", [])


def test_a_call_counts_in_reasoning_only_if_the_reply_ends_with_it():
    tokenizer, text = speaking(template("line tags", prompt="<think>")), f"Hm.\n\n{line_call(COUNT)}"
    assert read(tokenizer, text, tools=TOOLS) == ("Hm.", "", SAVE)
    assert read(tokenizer, text + "\n</think>\n", tools=TOOLS) == ("Hm.", "", SAVE)
    assert read(tokenizer, text + "</think>No.", tools=TOOLS) == (text, "No.", [])


@pytest.mark.parametrize("form", CALLS)
def test_a_reply_that_is_cut_short_never_gives_part_of_a_call_and_loses_no_text(form):
    source, call = template(form), ToolCall("save", {"count": 12, "text": "a"})
    tokenizer, text = speaking(source, False), written(source, [call])
    ids = bytewise(tokenizer, tokenizer.encode(text))
    for length in range(0, len(ids), 3):
        piece = run(reader(tokenizer, tools=TOOLS)[0], ids[:length], whole=False)
        assert piece.tool_calls == (call,) or (piece.tool_calls, piece.text) == ((), text[:length])


@pytest.mark.parametrize("form", CALLS)
def test_a_long_argument_streams(form):
    source, call = template(form), ToolCall("save", {"text": 'the "json"}\n' * 60})
    tokenizer = speaking(source)
    ids = tokenizer.encode_marker(written(source, [call]))
    parser = reader(tokenizer, tools=TOOLS)[0]
    parts = [part for token in ids[: len(ids) // 2] for part in parser.feed(token).call_parts]
    assert [part.name for part in parts[:2]] == ["save", ""]
    assert len(parts) > 20
    rest = run(parser, ids[len(ids) // 2 :]).call_parts
    assert json.loads("".join(part.arguments for part in (*parts, *rest))) == call.arguments


def test_a_streamed_call_that_breaks_off_stays_open_and_comes_as_text():
    tokenizer, text = speaking(template()), f'<tool_call>{{"name": "save", "arguments": {{"text": "{"a" * 300}"}} oops'
    piece = run(reader(tokenizer, tools=TOOLS)[0], tokenizer.encode(text + f"<tool_call>{JSON}</tool_call>"))
    broken, whole = piece.call_parts
    assert (broken.index, broken.last, broken.arguments[-2:], whole.index) == (0, False, 'a"', 1)
    assert (piece.text, list(piece.tool_calls)) == (text, SAVE)


def test_a_reply_ends_after_its_call_when_only_one_is_allowed():
    tokenizer = speaking(template())
    parser = reader(tokenizer, tools=TOOLS, parallel_tool_calls=False)[0]
    pieces = list(map(parser.feed, tokenizer.encode(f"<tool_call>{JSON}</tool_call>" * 2)))
    assert parser.done
    assert [call for piece in pieces for call in piece.tool_calls] == SAVE


def test_with_tool_choice_none_the_tools_are_neither_shown_nor_called():
    tokenizer, text = speaking(template()), f"<tool_call>{JSON}</tool_call>"
    assert tokenizer.encode_chat([user("a")], tools=TOOLS, tool_choice="none") == tokenizer.encode_chat([user("a")])
    assert read(tokenizer, text, tools=TOOLS, tool_choice="none") == ("", text, [])


@pytest.mark.parametrize("form", CALLS)
@settings(max_examples=25)
@given(st.data())
def test_a_damaged_call_is_read_alike_at_any_cut_and_is_a_call_or_all_text(form, data):
    source = template(form)
    words = re.findall(r"\w+|\W", written(source, [ToolCall("save", {"text": "a", "list": [1, {"b": None}]})]))
    for _ in range(data.draw(st.integers(1, 3))):
        place = data.draw(st.integers(0, len(words) - 1))
        words[place] = data.draw(st.sampled_from(["", " ", "\\", "'", words[place] * 2, *words]))
    text = "".join(words)
    _, answer, calls = read(speaking(source, False), text, tools=TOOLS)
    assert calls or answer == text
