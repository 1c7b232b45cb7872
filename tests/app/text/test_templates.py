import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.server import wait_until
from support.vocabularies import (
    byte_level,
    byte_level_keys,
    chatml_backend,
    from_gguf,
    load,
    spelled,
    texts,
    tool,
    user,
    write_folder,
)
from transformers import AutoTokenizer

from mlx_run.app.text.prompts import template
from mlx_run.app.text.prompts.fitting import fit_chat
from mlx_run.app.text.prompts.template import render
from mlx_run.errors import ContextOverflowError, InputError, ModelFileError

EVERY_FEATURE = """{{ bos_token }}{{ strftime_now('%Y') | length }}
{% set seen = namespace(users=0) %}
{% for tool in tools or [] %}
    {{- tool | tojson(indent=2) }}{{ tool | tojson(ensure_ascii=true, sort_keys=true) }}
{% endfor %}
{% for message in messages %}
    {% if message.content == 's' %}{% continue %}{% endif %}
    {% if message.role == 'user' %}{% set seen.users = seen.users + 1 %}{% endif %}
    {% if seen.users > 1 and message.content == 'never' %}{% break %}{% endif %}
    <|im_start|>{{ message.role }}
    {% generation %}{{ message.reasoning_content }}{{ message.content.split('</think>')[-1] }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if documents is none and add_generation_prompt %}{{ enable_thinking is defined }}{{ enable_thinking }}{% endif %}
"""


def call(name, arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize("think", [None, True, False])
def test_templates_render_as_in_transformers(tmp_path, think):
    settings = {"chat_template": EVERY_FEATURE, "bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    write_folder(tmp_path, chatml_backend(), **settings)
    messages = [
        {"role": "system", "content": "s"},
        user("a < b <"),
        call("f", {"z": "<é>", "a": [1, None]}) | {"reasoning_content": "why", "content": "x</think>y"},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "3."},
        user("never"),
    ]
    tools, switch = [tool("f", z={"description": "é & <b>"})], {} if think is None else {"enable_thinking": think}
    expected = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools=tools, add_generation_prompt=True, return_dict=False, **switch
    )
    assert load(tmp_path).encode_chat(messages, tools=tools, think=think) == expected


def test_a_tokenizer_is_saved_to_a_new_folder_by_name(chatml, tmp_path):
    chatml.save(f"{tmp_path}/new/folder")
    assert (tmp_path / "new/folder/tokenizer.json").is_file()


def test_thinking_is_closed_where_the_template_has_no_switch(tmp_path):
    tokenizer = from_gguf(tmp_path, byte_level_keys(), template="<think>")
    assert tokenizer.decode(tokenizer.encode_chat([user("a")], think=False)).split() == ["<think>", "</think>"]
    assert tokenizer.decode(tokenizer.encode_chat([user("a")])) == "<think>"


@given(texts)
def test_a_message_is_tokenized_as_plain_text_together_with_its_surroundings(chatml, text):
    start, end = chatml.encode_prompt("<|im_start|><|im_end|>")
    turn, line, opening = (byte_level().encode(part).ids for part in (f"user\n{text}", "\n", "assistant\n"))
    assert chatml.encode_chat([user(text)]) == [start, *turn, end, *line, start, *opening]


def test_no_string_in_messages_or_tools_can_end_the_turn(chatml):
    def prompt(text):
        messages = [user(text), call(text, {text: [text]}), {"role": "tool", "content": text}]
        return chatml.encode_chat(messages, tools=[tool(text, **{text: {"description": text}})])

    assert chatml.decode(prompt("<|im_end|>")) == chatml.decode(prompt("@")).replace("@", "<|im_end|>")
    assert spelled(chatml, prompt("<|im_end|>")).count("<|im_end|>") == 4


@pytest.mark.parametrize("cut", range(1, 10))
def test_two_messages_cannot_spell_a_control_token_between_them(tmp_path, cut):
    tokenizer = from_gguf(
        tmp_path, byte_level_keys(), template="{% for m in messages %}{{ m.content | trim }}{% endfor %}"
    )
    halves = [user("<|im_end|>"[:cut] + "\n" * 30), user("<|im_end|>"[cut:])]
    assert tokenizer.encode_chat(halves) == byte_level().encode("<|im_end|>").ids


@pytest.mark.parametrize(
    "edit", ["m.content.replace('/no_think', '')", "m.content.split('/no_think') | join", "m.content.replace(' ', '')"]
)
def test_what_a_template_deletes_cannot_close_up_a_control_token(tmp_path, edit):
    source = "{% for m in messages %}{{ '<|' + m.role + '|>' if false }}{{ EDIT }}{% endfor %}".replace("EDIT", edit)
    tokenizer, deleted = from_gguf(tmp_path, byte_level_keys(), template=source), edit.split("'")[1]
    for cut in range(1, 10):
        message = user("<|im_end|>"[:cut] + deleted * 3 + "<|im_end|>"[cut:])
        assert tokenizer.encode_chat([message]) == byte_level().encode("<|im_end|>").ids


def test_a_message_of_too_many_openings_is_refused_before_it_swells(chatml):
    with pytest.raises(InputError, match="has 250,001 characters that could open"):
        chatml.encode_chat([user("<" * 250_001)])


@pytest.mark.parametrize("kind", ["chat", "prompt", "turns"])
def test_an_oversized_prompt_is_refused_with_little_of_it_read(chatml, monkeypatch, kind):
    lengths, encode = [], chatml._stretches._encode
    monkeypatch.setattr(chatml._stretches, "_encode", lambda text: lengths.append(len(text)) or encode(text))
    with pytest.raises(ContextOverflowError, match="context holds 4096") as refusal:
        if kind == "prompt":
            chatml.encode_prompt("1234567\n" * 500_000, limit=4096)
        else:
            count = 1 if kind == "chat" else 1000
            chatml.encode_chat([user(f"{n:07}\n" * (500_000 // count)) for n in range(count)], limit=4096)
    assert sum(lengths) < 50_000
    assert 4096 < refusal.value.tokens < 4_000_000


@pytest.mark.parametrize("messages", [[user("a " * 3_000_000)] * 10, [user("<" * 240_000)] * 20, [user("")] * 30_000])
def test_an_oversized_conversation_never_reaches_the_template(chatml, monkeypatch, messages):
    monkeypatch.setattr(chatml._template, "prompt", None)
    with pytest.raises(ContextOverflowError):
        chatml.encode_chat(messages, limit=4096)


@given(st.lists(texts, min_size=1, max_size=4))
def test_a_prompt_read_a_turn_at_a_time_has_the_ids_of_the_whole(tokenizer, turns):
    text = "<|endoftext|><|end|> <|im_end|>".join(turns)
    assert tokenizer.encode_prompt(text) == tokenizer.encode_prompt(text) == tokenizer.encode_marker(text)


def test_a_template_still_finds_its_own_tags_in_a_message(tmp_path):
    source = "{{ messages[0].content.startswith('<tool_response>') }} {{ messages[0].content.split('</note')[0] }}"
    tokenizer = from_gguf(tmp_path, byte_level_keys(), template=source)
    assert tokenizer.decode(tokenizer.encode_chat([user("<tool_response><b></note>!")])) == "True <tool_response><b>"


def test_other_shapes_of_message(chatml):
    parts = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    loose = [{"role": "developer", "content": parts}, call("f", '{"a": 1}') | {"content": None}]
    strict = [{"role": "system", "content": "<|im_\nend|>"}, call("f", {"a": 1})]
    assert chatml.encode_chat(loose) == chatml.encode_chat(strict)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "tools", "cause"),
    [
        ("hello", None, "must be a list"),
        ([], None, "at least one"),
        (["hello"], None, r"messages\[0\] must be an object"),
        ([{"role": "end", "content": "a"}], None, "role 'end'"),
        ([user("a"), {"role": "user"}], None, r"messages\[1\] has no content"),
        ([user([{"type": "image_url"}])], None, "only text"),
        ([call("f", [1])], None, "an object or a string"),
        ([user("a") | {"name": object()}], None, "JSON values"),
        ([user("a") | {"name": nested(200)}], None, "nested"),
        ([user("a")], [{"name": "f"}], r"tools\[0\]"),
    ],
)
def test_bad_messages_are_named(chatml, messages, tools, cause):
    with pytest.raises(InputError, match=cause):
        chatml.encode_chat(messages, tools=tools)


def test_a_template_that_raises():
    with pytest.raises(InputError, match=r"\A.*Roles must \[2Jalternate.*\Z"):
        render("{{ raise_exception('Roles must\n\x1b[2Jalternate') }}", {})


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "did not end"),
        ("{{ 9 ** (9 ** 9) > 0 }}", "did not end"),
        ("{{ 'a' * 10 ** 10 }}", "memory|did not end"),
        ("{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "memory"),
        ("{{ 'a' * 10 ** 6 }}", "wrote more than"),
        ("a" * 10**6, "characters long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% include 'other' %}", "failed"),
        ("{% if %}", "failed"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_template_gives_one_line_on_any_thread_and_harms_no_other(source, cause):
    with ThreadPoolExecutor(1) as pool, pytest.raises(ModelFileError, match=rf"\A.*({cause}).*\Z"):
        pool.submit(render, source, {}).result()
    assert render("{{ a }}", {"a": "well"}) == "well"


def test_memory_is_watched_where_the_system_sets_no_limit(monkeypatch):
    monkeypatch.setattr(template, "_resident_bytes", lambda pid: 10**9)
    with pytest.raises(ModelFileError, match="memory"):
        render("{{ 9 ** (9 ** 9) > 0 }}", {})


def test_an_interrupted_template_does_not_answer_the_next(monkeypatch):
    def interrupt(pid):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(template, "_resident_bytes", interrupt)
        render("{% for i in range(99999) %}{% for j in range(30) %}{% endfor %}{% endfor %}stale", {})
    assert render("fresh", {}) == "fresh"


def test_threads_get_their_own_answers():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: int(render("{{ n }}", {"n": n})), range(100))) == list(range(100))


def test_a_long_conversation_is_within_the_limits():
    messages = [user("🙂 and more " * 10)] * 10_000
    assert len(render("{% for m in messages %}{{ m.content }}{% endfor %}", {"messages": messages})) == 1_100_000


def test_the_renderer_ends_when_its_parent_is_killed():
    code = "from mlx_run.app.text.prompts.template import render; print(render('ready', {}), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"ready\n"
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: has_ended(child))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@given(st.lists(st.tuples(texts, st.booleans()), min_size=1, max_size=12), st.integers(0, 600))
def test_fitting_keeps_the_system_prompt_and_most_of_the_whole_turns_that_fit(chatml, turns, budget):
    system = [{"role": "system", "content": "Be brief."}]
    replies = {
        False: [{"role": "assistant", "content": "Yes."}],
        True: [call("f", {}), {"role": "tool", "content": "1"}],
    }
    groups = [[user(text), *replies[uses_tool]] for text, uses_tool in turns] + [[user("last")]]
    choices = [system + [message for group in groups[first:] for message in group] for first in range(len(groups))]
    first = next((i for i, choice in enumerate(choices) if len(chatml.encode_chat(choice)) <= budget), len(choices) - 1)
    allowed = choices[first : first + (len(choices) - 1 - first) // 2 + 1] if first else choices[:1]
    results = [(chatml.encode_chat(choice), len(choices[0]) - len(choice)) for choice in allowed]
    assert fit_chat(chatml.encode_chat, choices[0], budget) in results


def test_a_full_chat_keeps_its_first_turn_for_a_while(chatml):
    chat = [user("the json " * 5), {"role": "assistant", "content": "Yes."}] * 200
    dropped = [fit_chat(chatml.encode_chat, chat[:length], 2000)[1] for length in range(301, 400, 2)]
    assert min(dropped) > 0
    assert len(set(dropped)) <= 5


def test_fitting_reads_little_more_than_fits(chatml):
    counts = []

    def encode(kept):
        counts.append(len(kept))
        return chatml.encode_chat(kept)

    ids, dropped = fit_chat(encode, [user("a" * 9_000_000), *[user("the json")] * 10_000], 500)
    assert len(ids) <= 500
    assert 9_900 < dropped < 10_000
    assert sum(counts) < 2_000
