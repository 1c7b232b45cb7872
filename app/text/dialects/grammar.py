"""Writes the grammar of an answer and of calls in a dialect, in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from llguidance import regex_to_lark

from mlx_run.app.text.dialects.dialect import GAP, Body, CallForm, Dialect, Envelope, marks
from mlx_run.app.text.schemas import as_list, referred, types_of

# One grammar serves a whole reply. Its first letter, which no model writes, says what follows.
AT_START, AFTER_REASONING, IN_CALL = "s", "r", "c"

# Room to indent, but bounded: a model that is denied what it wants to say will otherwise write spaces for ever.
_JSON = {
    "whitespace_pattern": r"[ ]|\n[ \t]{0,40}",
    "lenient": True,
    "coerce_one_of": True,
    "json_allow_general_unicode_escapes": True,
}
_SPACE = r"[ \n\t]{0,12}"
_ANYTHING = "(?s:.*)"
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-][01][0-9]:[0-5][0-9])"
_UUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}", "uuid": _UUID}
_NARROWING = {"const", "pattern", "format", "minLength", "maxLength"}
_EVERY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
# Members chain their rules, and llguidance follows a chain on its stack. A larger schema is only validated.
_LARGEST_SPELLED_OUT = 20_000
_DEEPEST_SPELLED_OUT = 12

Json = Mapping[str, Any]


def reply_grammar(dialect: Dialect, answer: Json | None, tools: Mapping[str, Json]) -> str:
    """`tools` has the schema of each one's arguments."""
    rules = _Rules()
    calls = [_Calls(rules, form).run(tools) for form in dialect.forms] if tools else []
    options = list(calls)
    if answer is not None:
        if (
            tools
            and (form := dialect.forms[0]).body is Body.ENVELOPE
            and not marks(form.opening)
            and all(form.envelope.keys)
        ):
            answer, options = _answer_or_call(answer, tools, form.envelope), []
        ending = "|".join(_glue(marker) for marker in dialect.framing if dialect.answer_start)
        options.append(
            f"{_regex(_glue(dialect.answer_start))} {rules.json(answer, answer)} {_regex(ending)}{'?' * bool(ending)}"
        )
    whole = rules.add(" | ".join(options))
    space, thinking = f"/{_SPACE}/", f"/{_SPACE}{_glue(dialect.reasoning.start.strip())}{_ANYTHING}/"
    first = f"({thinking} | {space} {whole})" if dialect.opens_reasoning else whole
    starts = [f'"{AT_START}" {first}', f'"{AFTER_REASONING}" {space} {whole}']
    starts += [f'"{IN_CALL}" {run}' for run in calls]
    # Forcing the usual tokens of a key helps a model that never saw the schema. Its own markers it knows better.
    is_plain = not (calls or dialect.answer_start or marks(dialect.reasoning.start)[1:])
    header = f"%llguidance {json.dumps({'no_forcing': not is_plain})}"
    return "\n".join([header, f"start: {' | '.join(starts)}", *rules.lines])


def _answer_or_call(answer: Json, tools: Mapping[str, Json], envelope: Envelope) -> Json:
    """Where a call is bare JSON, only one schema can tell the two apart: the lexer does not go back."""
    name_key, arguments_key = envelope.keys
    calls = [
        {
            "type": "object",
            # With an $id of its own, a "#/..." reference inside still means the tool's schema.
            "properties": {
                name_key: {"const": name},
                arguments_key: {**schema, "type": "object", "$id": f"urn:tool:{place}"},
            },
            "required": [name_key, arguments_key],
            "additionalProperties": False,
        }
        for place, (name, schema) in enumerate(tools.items())
    ]
    return {"anyOf": [{**answer, "$id": "urn:reply:answer"}, *calls]}


def _escaped(text: str) -> str:
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def _glue(marker: str) -> str:
    """A regular expression that lets the whitespace vary between marks, and at an edge that has some."""
    inner = _SPACE.join(r"[A-Za-z0-9_:-]{0,40}" if mark == GAP else _escaped(mark) for mark in marks(marker))
    return _SPACE * marker[:1].isspace() + inner + _SPACE * (marker[-1:].isspace() and bool(inner))


def _regex(pattern: str) -> str:
    return f"/{pattern}/" if pattern else ""


def _literal(text: str) -> str:
    return _regex(_escaped(text))


class _Rules:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self.lines: list[str] = []

    def add(self, body: str, attribute: str = "") -> str:
        return self.named(attribute + body, lambda: body, attribute)

    def named(self, key: str, body: Callable[[], str], attribute: str = "") -> str:
        """The name is there before the body is made, so that it may refer to itself."""
        if key not in self._names:
            self._names[key] = name = f"r{len(self._names)}"
            self.lines.append(f"{name}{attribute}: {body() or json.dumps('')}")
        return self._names[key]

    def json(self, schema: Json, root: Json) -> str:
        text = json.dumps({**schema, "x-guidance": _JSON})
        if schema is not root and '"$ref": "#' in text:
            text = json.dumps({**schema, "x-guidance": _JSON, "$defs": {"root": root}})
            text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
        return self.add(f"%json {text}")


class _Calls:
    def __init__(self, rules: _Rules, form: CallForm) -> None:
        self._rules, self._form = rules, form
        self._root: Json = {}
        self._depth = 0

    def run(self, tools: Mapping[str, Json]) -> str:
        form = self._form
        before, after_name, after = "", form.after_name, ""
        if form.body is Body.ENVELOPE:
            before, after_name, after = (
                form.envelope.before_name,
                form.envelope.after_name,
                form.envelope.after_arguments,
            )
        middle = _glue(after_name)
        if GAP in form.after_name:  # an id or a header, of which any part may be missing, but that lengthens no name
            varying, _, fixed = after_name.rpartition(GAP)
            starts = "|".join([*(_escaped(mark) for mark in marks(varying) if not mark[0].isalnum()), "[ ]"])
            middle = f"(({starts})[A-Za-z0-9_]{{0,12}}){{0,4}}{_glue(fixed)}"
        middle += _SPACE * (form.body in (Body.OBJECT, Body.ENVELOPE) and not form.quote)
        # The id after the arguments is ours to give, so the model may leave it out.
        end = f"({_glue(after)}|{_glue('}' * after.count('}'))})" if after else ""
        each = (f"/{_escaped(name)}{middle}/ {self._arguments(schema)}" for name, schema in tools.items())
        call = self._rules.add(" | ".join(each))
        more = "" if form.between is None else f"(/{_SPACE}{end}{_glue(form.between + before)}/ {call})*"
        opening = _regex(_SPACE + _glue(form.opening + before))
        return self._rules.add(f"{opening} {call} {more} /{_SPACE}{end}{_glue(form.closing + ' ')}/")

    def _arguments(self, schema: Json) -> str:
        form, self._root = self._form, schema
        if form.body in (Body.ENVELOPE, Body.OBJECT) and not form.quote:
            whole = {**schema, "type": "object"}
            return self._rules.json(whole, whole)
        schema = self._resolved(schema) if len(json.dumps(schema)) <= _LARGEST_SPELLED_OUT else {}
        if form.body is Body.TAGS:
            return self._members(schema, self._tagged, "")
        if form.body is Body.KEYWORDS:
            return f'"(" {self._members(schema, self._keyword, "/, ?/")} ")"'
        return self._object(schema)

    def _resolved(self, schema: Any) -> Json:
        seen = set()
        while (
            isinstance(schema, Mapping) and isinstance(reference := schema.get("$ref"), str) and id(schema) not in seen
        ):
            seen.add(id(schema))
            schema = referred(self._root, reference)
        return schema if isinstance(schema, Mapping) else {}

    def _members(self, schema: Json, member: Callable[[str, Json], str], separator: str) -> str:
        """The declared ones in order. `member` takes a regular expression for the key."""
        rules, properties, required = self._rules, schema.get("properties", {}), schema.get("required", ())
        properties = properties | {key: True for key in required if key not in properties}
        first = rest = ""  # from here on: with no member before, and with one
        if (others := schema.get("additionalProperties", not properties)) is not False:
            other = rules.add(member(r"[A-Za-z0-9_$@.-]{1,64}", self._resolved(others)))
            rest = rules.add(f"({separator} {other})*")
            first = rules.add(f"({other} {rest})?")
        for key in reversed(sorted(properties) if self._form.sorts_keys else properties):
            if properties[key] is not False:
                own, may_skip = rules.add(member(_escaped(key), self._resolved(properties[key]))), key not in required
                first = rules.add(f"{own} {rest}" + f" | {first or json.dumps('')}" * may_skip)
                rest = rules.add(f"({separator} {own}){'?' * may_skip} {rest}")
        return first

    def _options(self, schema: Json, depth: int = 0) -> list[Json]:
        """Schemas that each have one constant or one type."""
        if "const" in schema or "enum" in schema:
            return [{"const": value} for value in schema.get("enum", [schema.get("const")])]
        branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf", [])[:1]
        if branches and "type" not in schema and depth < 3:
            return [option for branch in branches for option in self._options(self._resolved(branch), depth + 1)]
        kinds = as_list(schema.get("type")) or sorted(types_of(schema, self._root)) or _EVERY_TYPE
        return [{**schema, "type": kind} for kind in kinds]

    def _tagged(self, key: str, schema: Json) -> str:
        tags, options = self._form.tags, []
        for option in self._options(schema):
            is_string = option.get("type") == "string" or isinstance(option.get("const"), str)
            before = tags.before_string if is_string else tags.before_other
            start = f"/{_SPACE}{_glue(tags.before_key.strip())}{key}{_escaped(before)}/"
            if is_string:
                text, is_free = self._raw_string(option, tags.after_value), not option.keys() & _NARROWING
                # As for the reader, a closing tag that no other tag follows was only quoted.
                goes_on = rf"(/{_SPACE}[^\s{_escaped(marks(tags.before_key)[0][0])}<]/ {text})*"
                options.append(f"{start} {text} {goes_on * is_free}")
                if is_free and tags.before_string == tags.before_other:  # this allows the others too
                    return options[-1]
            else:
                options.append(f"{start} ({self._single(option)}) {_literal(tags.after_value)}")
        return " | ".join(options)

    def _raw_string(self, schema: Json, closing: str) -> str:
        """Text that has no escapes, with what closes it."""
        if "const" in schema:
            return _literal(schema["const"] + closing)
        pattern = f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"
        pattern = _FORMATS.get(schema.get("format", ""), pattern)
        if whole := re.fullmatch(r"\^([^|]*[^\\])\$", schema.get("pattern", "")):
            pattern = regex_to_lark(whole[1], "dw")
        tag = closing.lstrip()  # as for the reader, a line break after it does as well as one before
        endings = _escaped(closing) + f"|{_escaped(tag + closing[: -len(tag)])}" * (tag != closing)
        return self._rules.add(f"/{pattern}/", f"[suffix=/{endings}/]")

    def _keyword(self, key: str, schema: Json) -> str:
        return f"/{key}=/ {self._value(schema)}"

    def _object(self, schema: Json) -> str:
        key = "{0}" if self._form.body is Body.OBJECT else "('{0}'|\"{0}\")"
        members = self._members(schema, lambda name, inner: f"/{key.format(name)}: ?/ {self._value(inner)}", "/, ?/")
        return f'"{{" {members} "}}"'

    def _value(self, schema: Json) -> str:
        """In Gemma's notation, or in JSON with Python's literals."""
        key = f"{self._form.quote} {id(self._root)} {id(schema) if schema else ''}"
        self._depth += 1
        name = self._rules.named(key, lambda: " | ".join(map(self._single, self._options(schema))))
        self._depth -= 1
        return name

    def _single(self, schema: Json) -> str:
        quote, kind, constant = self._form.quote, schema.get("type"), schema.get("const")
        is_python = self._form.body is not Body.OBJECT
        if self._depth > _DEEPEST_SPELLED_OUT:
            return self._rules.json(schema, self._root)
        if kind == "object":
            return self._object(schema)
        if kind == "array" and "prefixItems" not in schema:
            item = self._value(self._resolved(schema.get("items")))
            least, most = schema.get("minItems", 0), schema.get("maxItems")
            more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
            items = "" if most == 0 else item if most == 1 else f"{item} (/, ?/ {item}){more}"
            return f'"[" ({items or json.dumps("")}){"?" * (not least)} "]"'
        if len(quote) > 1 and (kind == "string" or isinstance(constant, str)):
            return f"{_literal(quote)} {self._raw_string(schema, quote)}"
        if "const" in schema and not isinstance(constant, list | dict):
            spellings = [json.dumps(constant, ensure_ascii=False), *[repr(constant)] * is_python]
            return " | ".join(map(_literal, dict.fromkeys(spellings)))
        as_json = self._rules.json(schema, self._root)  # which the reader takes in any notation
        if not is_python:
            return as_json
        is_any_string = kind == "string" and not schema.keys() & _NARROWING
        spelled = (
            r"'([^'\\]|\\.|'[A-Za-z0-9])*'"
            if is_any_string
            else {"boolean": "True|False", "null": "None"}.get(str(kind))
        )
        return f"/{spelled}/ | {as_json}" if spelled else as_json
