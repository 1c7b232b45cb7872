"""Whatever a caller sends reaches the prompt, however strict the template."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.dialects import CALLS, reader, run, speaking, template
from support.vocabularies import PHI, tool, user

from mlx_run.errors import InputError

TOOLS = [tool("save", text={"type": "string", "description": "What to keep."})]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"


def refusing(condition):
    return "{% for m in messages %}{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}{% endfor %}"


ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate') }}{% endif %}{% endfor %}"
)
NATIVE = {
    "lenient": template(),
    "alternating": ALTERNATING + template(),
    "first system only": refusing("m.role == 'system' and not loop.first") + template(),
    "one call": refusing("m.tool_calls and m.tool_calls[1:]") + template(),
    "first call only": template(CALLS["tagged json"].replace("in m.tool_calls", "in m.tool_calls[:1]")),
    "short ids": refusing("m.role == 'tool' and m.tool_call_id | length != 9") + template(),
    "no text with calls": template().replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
    "text arguments": template(CALLS["tagged json"].replace("f.arguments | tojson", "'' + f.arguments")),
    "drops late systems": template().replace(
        "in messages", "in messages if m is sameas messages[0] or m.role != 'system'"
    ),
}
STRICT = NATIVE | {
    "no calls": TURNS,
    "only two roles": refusing("m.role in ('system', 'tool')") + ALTERNATING + TURNS,
    "drops results": TURNS.replace("in messages", "in messages if m.role != 'tool'"),
}


def calling(*words, content=None):
    calls = [{"id": f"call_{word}_0123", "function": {"name": "save", "arguments": {"text": word}}} for word in words]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def prompt(source, messages, **options):
    tokenizer = speaking(source)
    return tokenizer.decode(tokenizer.encode_chat(messages, **options))


def group(kind, word):
    if kind in ("call", "calls"):
        words = [f"{word}{letter}" for letter in "ab"[: len(kind) - 3]]
        results = [said("tool", f"{each}r.", tool_call_id=f"call_{each}._0123") for each in words]
        return [calling(*(f"{each}." for each in words), content=f"{word}." * (kind == "calls")), *results]
    return [said(kind, f"{word}.")]


@pytest.mark.parametrize("name", STRICT)
@settings(max_examples=20)
@given(st.lists(st.sampled_from(["system", "user", "assistant", "tool", "call", "calls"]), max_size=6))
def test_every_word_reaches_the_prompt(name, kinds):
    messages = [message for place, kind in enumerate(["user", *kinds][::-1]) for message in group(kind, f"W{place}")]
    for history in (messages, [user("Wfirst."), *messages[:-1]]):
        text = prompt(STRICT[name], history, tools=TOOLS)
        assert set(re.findall(r"W\w+\.", repr(history))) <= set(re.findall(r"W\w+\.", text))
        assert "What to keep." in text
        assert ("You may call these tools" in text) == (name not in NATIVE)


def test_a_history_that_the_template_takes_is_left_as_it_is():
    messages = [said("assistant", "a"), user("b"), user("c"), said("system", "d")]
    assert prompt(TURNS, messages) == "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>" for m in messages)


def test_a_late_system_message_leaves_the_start_of_the_prompt_alone():
    messages, source = [said("system", "a"), user("b"), said("assistant", "c"), user("d")], STRICT["first system only"]
    assert prompt(source, [*messages, said("system", "e")]).startswith(
        prompt(source, messages).removesuffix("assistant\n")
    )


@pytest.mark.parametrize("before", [[], [user("a"), said("assistant", "b")]])
def test_a_last_system_message_becomes_the_users_if_no_turn_would_follow_it(before):
    source = TURNS + "{{ '<|im_start|>assistant' if messages[-1].role != 'system' }}"
    assert prompt(source, [*before, said("system", "c")]).endswith("user\nc<|im_end|><|im_start|>assistant")


def test_a_first_call_is_not_taken_for_the_users_message():
    source = "{{ messages[0].content }}" + template().replace("in messages", "in messages[1:]")
    assert "Wword" in prompt(source, [calling("Wword"), said("tool", "b")])


@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_an_answer_that_quotes_the_end_of_reasoning_stays_whole(thought):
    source = template().replace("m.content", "m.content.split('</think>')[-1]")
    assert "assistant\nIt ends at </think>." in prompt(
        source, [user("a"), said("assistant", thought + "It ends at </think>."), user("b")]
    )


@pytest.mark.parametrize("late", ["", "{{ m.content if m.tool_calls }}"])
def test_text_goes_before_its_calls_though_the_template_drops_it_or_puts_it_after(late):
    source = NATIVE["no text with calls"].replace("<|im_end|>{% endfor %}", late + "<|im_end|>{% endfor %}")
    messages = [user("a"), *group("calls", "Wa"), *group("calls", "Wb")]
    assert prompt(source, messages) == prompt(template(), messages).replace(".<tool_call>", ".\n<tool_call>")


def test_continued_reasoning_turns_reasoning_on():
    source = template(prompt="{{ '<think></think>' if not enable_thinking }}")
    assert prompt(source, [user("a"), said("assistant", "", reasoning="Hm")]).endswith("assistant\n<think>Hm")


def test_results_are_put_in_the_order_of_their_calls():
    results = [said("tool", f"Of {word}.", tool_call_id=f"call_{word}_0123") for word in "ba"]
    assert re.findall(r"Of \w", prompt(template(), [user("u"), calling("a", "b"), *results])) == ["Of a", "Of b"]


def test_calls_written_as_text_have_the_models_own_token_and_no_other():
    tokenizer = speaking(TURNS + "{# <|tool_call|> #}")
    ids = tokenizer.encode_chat([user("a"), calling("<|tool_call|>"), said("tool", "b")])
    assert '<|tool_call|>[{"name": "save", "arguments": {"text": "<|tool_call|>"}}]' in tokenizer.decode(ids)
    assert ids.count(*tokenizer.encode_marker("<|tool_call|>")) == 1


def test_an_id_that_is_all_that_names_the_tool():
    source = template(
        "{% for c in m.tool_calls %}<|use|>{{ c.id }}<|with|>{{ c.function.arguments | tojson }}{% endfor %}"
    )
    assert "<|use|>functions.save:0<|with|>" in prompt(source, [user("a"), calling("b"), said("tool", "c")])


def test_a_template_that_fails_over_a_tool_gets_a_plainer_one_or_text():
    source = (
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ ' ' + p.type + p.default | default('') }}"
        "{% endfor %}{% endfor %}"
    ) + TURNS
    assert prompt(source, [user("a")], tools=[tool("f", n={"type": "integer", "default": 3})]).startswith("f integer3")
    assert '{"name": "f"' in prompt(source, [user("a")], tools=[tool("f", n={"enum": [1]})])


def test_where_tools_go():
    in_system = TURNS.replace("{{ m.content }}", "{{ m.content }}{{ '<t>' + m.tools if m.tools }}")
    assert 'Rules.<t>[{"name": "save"' in prompt(in_system, [said("system", "Rules."), user("a")], tools=TOOLS)
    assert [speaking(source).takes_tools for source in (in_system, template(), PHI)] == [True, True, False]


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["m.reasoning", "m.thinking", "m.content[0].thinking"])
def test_reasoning_goes_where_the_template_reads_it(given, read):
    source = TURNS.replace("{{ m.content }}", "{{ " + read + " }}{{ m.content if m.content is string }}")
    assert "Because." in prompt(source, [user("a"), said("assistant", "b", **{given: "Because."}), user("c")])


def test_a_broken_call_and_an_image_in_a_result_do_not_end_the_conversation():
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "save", "arguments": '{"text": "Kin'}}]}
    text = prompt(template("line tags"), [user("a"), broken, said("tool", [{"type": "image_url", "image_url": {}}])])
    assert '{"text": "Kin' in text
    assert "cannot see it" in text


@pytest.mark.parametrize(
    ("last", "ending", "says", "reasoning", "answer"),
    [
        ({"content": "The port of "}, "assistant\nThe port of ", " Cobh</think>", "", " Cobh</think>"),
        ({"content": "A", "reasoning_content": "Hm"}, "<think>Hm</think>A", "b", "", "b"),
        ({"content": "<think>First"}, "assistant\n<think>First", " this</think>b", " this", "b"),
        ({"content": "", "reasoning_content": "First"}, "assistant\n<think>First", ".</think>b", ".", "b"),
        ({"content": ""}, "Hi<|im_end|><|im_start|>assistant\n<think>", "a</think>b", "a", "b"),
    ],
)
def test_a_last_message_from_the_assistant_is_continued(last, ending, says, reasoning, answer):
    source = template(prompt="<think>").replace("m.content", "m.content | trim")
    messages, tokenizer = [user("Hi"), {"role": "assistant", **last}], speaking(source)
    assert prompt(source, messages).endswith(ending)
    piece = run(reader(tokenizer, messages)[0], tokenizer.encode(says))
    assert (piece.reasoning, piece.text) == (reasoning, answer)


def test_effort_and_arguments_reach_the_template():
    source = "{{ reasoning_effort }} {{ enable_thinking }} {{ day }}"
    assert (
        prompt(source, [user("a")], reasoning_effort="low", template_arguments={"day": "Friday"}) == "low True Friday"
    )
    assert prompt(source, [user("a")], reasoning_effort="max") == "high True "
    assert prompt(source, [user("a")], reasoning_effort="none") == "low False "
    picky = "{{ reasoning_effort if reasoning_effort in ('none', 'high') else raise_exception('No') }}"
    assert [prompt(picky, [user("a")], reasoning_effort=each) for each in ("none", "medium")] == ["none", "high"]


def test_an_argument_cannot_spell_a_control_token():
    tokenizer = speaking("{{ day }}")
    assert not tokenizer.control_ids & {*tokenizer.encode_chat([user("a")], template_arguments={"day": "<|im_end|>"})}


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tool_choice": "save", "tools": TOOLS},
        {"tool_choice": {"function": {"name": "other"}}, "tools": TOOLS},
        {"reasoning_effort": "lots"},
        {"reasoning_budget": -1},
        {"template_arguments": ["a"]},
        {"template_arguments": {"messages": []}},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        prompt(TURNS, [user("a")], **options)
