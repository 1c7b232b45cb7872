"""The expected texts are what Go's text/template writes."""

from datetime import date, datetime, timedelta

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.vocabularies import tool, user

from mlx_run.app.text.prompts.go_template import jinja_from_go
from mlx_run.app.text.prompts.renderer import ENVIRONMENT
from mlx_run.app.text.prompts.template import render
from mlx_run.errors import ModelFileError, UnsupportedError

CALL = {"id": "c", "function": {"name": "f", "arguments": {"b": 1, "a": "é"}}}
MESSAGES = [
    {"role": "system", "content": "S"},
    user("a"),
    user("b"),
    {"role": "assistant", "content": "c", "reasoning_content": "hm", "tool_calls": [CALL]},
    user("d"),
]
TOOL = tool("f", y={"type": ["string", "null"]}, x={"type": "integer", "enum": [1, 2]})


def run(source, messages=MESSAGES, **variables):
    return ENVIRONMENT.from_string(jinja_from_go(source)).render(messages=messages, **variables)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ range .Messages }}{{ .Role }}:{{ .Content }};{{ end }}", "system:S;user:a\n\nb;assistant:c;user:d;"),
        ("a \n{{- len .Messages -}}\n b {{/* }} */}} {% c %} {{ `}}` }}", "a4b  {% c %} }}"),
        ("{{ range $i, $_ := .Messages }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ $i }}{{ end }}{{ end }}", "3"),
        (
            '{{ $n := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "tool" "user" }}{{ $n = $i }}{{ end }}'
            "{{ end }}{{ $n }}",
            "3",
        ),
        ("{{ $n := 1 }}{{ if .Messages }}{{ $n := 2 }}{{ $n }}{{ end }}{{ $n }}", "21"),
        (
            "{{ range .Messages }}{{ if .ToolCalls }}T{{ else if ne .Role `user` }}S{{ else }}U{{ end }}{{ end }}",
            "SUTU",
        ),
        ("{{ range .Messages }}{{ with .Thinking }}{{ . }}{{ else }}{{ len .Role }}{{ end }}{{ end }}", "64hm4"),
        ("{{ range .Messages }}{{ if not .Thinking }}{{ continue }}{{ end }}{{ .Content }}{{ break }}{{ end }}", "c"),
        ("{{ range (index .Messages 0).ToolCalls }}x{{ else }}{{ or .Suffix .System }}{{ end }}", "S"),
        ("{{ (index (index .Messages 2).ToolCalls 0).Function.Arguments }}", '{"b":1,"a":"é"}'),
        ('{{ .Messages | len | printf "%s=%d%%" "n" }} {{ and .Think .IsThinkSet }}', "n=4% true"),
        (
            "{{ if .Messages }}{{ range .Tools }}{{ range $k, $p := .Function.Parameters.Properties }}"
            "{{ $k }}: {{ $p | toTypeScriptType }} {{ $p.Type }} {{ json $p.Enum }};{{ end }}{{ end }}{{ end }}",
            "x: number integer [1,2];y: string | null [string null] [];",
        ),
        (
            "{{ if .Messages }}{{ range .Tools }}{{ range .Function.Parameters.Properties }}"
            "{{ len .Type }} {{ index .Type 0 }} {{ range .Type }}{{ . }},{{ end }};{{ end }}{{ end }}{{ end }}",
            "1 integer integer,;2 string string,null,;",
        ),
        ('{{ printf "%%d%*s|" (len .Messages) "a" }}', "%d   a|"),
        ("{{ .System }}<{{ .Prompt }}>{{ .Response }}.", "S<a\n\nb>c.<d>"),
        ("{{ if .Prompt }}<{{ .Prompt }}>{{ end }}", "<a\n\nb>c<d>"),
    ],
)
def test_go_semantics(source, text):
    assert run(source, tools=[TOOL]) == text


def test_calls_are_not_joined_to_text_and_a_result_knows_its_tool():
    source = "{{ range .Messages }}{{ .ToolName }}{{ or .Content (len .ToolCalls) }};{{ end }}"
    said = {"role": "assistant", "content": "a"}
    result = {"role": "tool", "content": "b", "tool_call_id": "c"}
    assert run(source, [said, said | {"content": "", "tool_calls": [CALL]}, result]) == "a;1;fb;"


def test_reasoning_can_be_turned_off():
    source = "{{ if .Messages }}{{ .Think }} {{ .ThinkLevel }}{{ end }}"
    assert (run(source, enable_thinking=False), run(source, reasoning_effort="low")) == ("false ", "true low")


@given(st.dates(date(2001, 1, 1), date(2099, 12, 31)))
@example(date(2028, 3, 1))
@example(date(2027, 1, 1))
def test_yesterday(day):
    now = datetime(day.year, day.month, day.day).strftime
    assert run("{{ yesterdayDate }}", [user("a")], strftime_now=now) == str(day - timedelta(1))


@given(st.text(st.characters(codec="utf-8") | st.sampled_from("{%#}\\\"'\r\n")).filter(lambda t: "{{" not in t + "{"))
def test_text_stays_text(text):
    assert run(text + "{{ .Prompt }}", [user(text)]) == text * 2


@pytest.mark.parametrize(
    "source",
    [
        "{{ .Nothing }}",
        '{{ define "x" }}{{ end }}',
        "{{ if .System }}",
        "{{ end }}",
        "{{ .System",
        "{{ $x }}",
        "{{ }}",
        "{{ (.System }}",
        "{{ .System) }}",
        '{{ printf "%q" .System }}',
        "{{ " + "(" * 5000 + " }}",
        "{{" * 20_000,
    ],
    ids=lambda source: source[:20],
)
def test_what_is_not_understood_is_refused(source):
    with pytest.raises(UnsupportedError, match=r"\A.*cannot be translated.*\Z"):
        jinja_from_go(source)


def test_it_runs_under_the_limits_of_any_template():
    source = '{{ $s := "x" }}{{ range .Messages }}' + "{{ $s = print $s $s }}" * 20 + "{{ end }}"
    with pytest.raises(ModelFileError, match=r"memory|did not end"):
        render(jinja_from_go(source), {"messages": MESSAGES})
