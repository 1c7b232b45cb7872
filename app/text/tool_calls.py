"""Finds tool calls in an answer. GLM and Qwen both write them between <tool_call> tags, in three forms."""

import json
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from mlx_run.app.exchange.messages import Tool, checked_tools
from mlx_run.app.exchange.reply import ToolCall
from mlx_run.app.text.scanning import Scanner, Trimmer

_START, _END = "<tool_call>", "</tool_call>"
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


class CallExtractor:
    """Takes well-formed calls, and the whitespace round them, out of the text. Anything else stays text."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        functions = [tool["function"] for tool in checked_tools(tools) or ()]
        self._schemas = {function["name"]: function.get("parameters") for function in functions}
        self._start, self._end = Scanner([_START]), Scanner([_END])
        self._blank = Trimmer()
        self._body: list[str] | None = None  # of the open call
        self._after_call = False
        self._has_text = False

    def feed(self, text: str) -> tuple[str, list[ToolCall]]:
        passed, calls = "", []
        while text:
            if self._body is None:
                before, start, text = self._start.feed(text)
                passed += self._text(before)
                self._body = [] if start else None
                continue
            before, end, text = self._end.feed(text)
            self._body.append(before)
            if end:
                body, self._body = "".join(self._body), None
                if call := parse_call(body, self._schemas):
                    calls.append(call)
                    self._blank.flush()
                    self._after_call = True
                else:
                    passed += self._text(_START + body + _END)
        return passed, calls

    def flush(self) -> str:
        unfinished = "" if self._body is None else _START + "".join(self._body)
        self._body = None
        passed = self._text(unfinished + self._start.flush() + self._end.flush())
        return passed if self._after_call else passed + self._blank.flush()

    def _text(self, text: str) -> str:
        passed = self._blank.feed(text)
        if passed:
            if self._after_call and not self._has_text:
                passed = passed.lstrip()
            self._after_call, self._has_text = False, True
        return passed


def parse_call(body: str, schemas: Mapping[str, Any]) -> ToolCall | None:
    """None if the call is malformed, or names none of the tools, whose parameters `schemas` describes."""
    body = body.strip()
    try:
        if body.startswith("{"):
            name, arguments = _json_call(body)
        else:
            name, texts = _qwen_coder_call(body) if body.startswith("<function=") else _glm_call(body)
            arguments = {key: _typed(text, _allowed_types(schemas.get(name), key)) for key, text in texts.items()}
    except (ValueError, RecursionError):
        return None
    return ToolCall(name, arguments) if name in schemas else None


def _json_call(body: str) -> tuple[str, dict[str, Any]]:
    """{"name": NAME, "arguments": {...}}"""
    call = _loads(body)
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = _loads(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict | None):
        raise ValueError(body)
    return name, arguments or {}


def _glm_call(body: str) -> tuple[str, dict[str, str]]:
    """NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>..."""
    name, first, rest = body.partition("<arg_key>")
    texts = {}
    for argument in _elements(first + rest, "<arg_key>", "</arg_value>"):
        key, value = argument.split("</arg_key>", 1)
        texts[key.strip()] = _after("<arg_value>", value)
    return name.strip(), texts


def _qwen_coder_call(body: str) -> tuple[str, dict[str, str]]:
    """<function=NAME><parameter=KEY>VALUE</parameter>...</function>, with VALUE on lines of its own."""
    (function,) = _elements(body, "<function=", "</function>")
    name, rest = function.split(">", 1)
    pairs = (argument.split(">", 1) for argument in _elements(rest, "<parameter=", "</parameter>"))
    return name, {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}


def _elements(text: str, start: str, end: str) -> list[str]:
    *elements, rest = text.split(end)
    if rest.strip():
        raise ValueError(rest)
    return [_after(start, element) for element in elements]


def _after(start: str, text: str) -> str:
    before, inside = text.split(start, 1)
    if before.strip():
        raise ValueError(before)
    return inside


def _typed(text: str, types: set[str]) -> Any:
    """Strings are written bare and other values as JSON, so only the schema can tell 123 from "123"."""
    try:
        value = _loads({"True": "true", "False": "false"}.get(text, text) if "boolean" in types else text)
    except ValueError:
        return text
    fits_as_json = not isinstance(value, str) and _JSON_TYPES[type(value)] & types
    return text if "string" in types and not fits_as_json else value


def _allowed_types(parameters: Any, key: str) -> set[str]:
    types: set[str] = set()
    pending, seen = [_child(_child(parameters, "properties"), key)], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(map(str, _as_list(schema.get("type"))))
        for value in _as_list(schema.get("enum")) + _as_list(schema.get("const")):
            types |= _JSON_TYPES.get(type(value), set())
        pending += [option for word in ("anyOf", "oneOf", "allOf") for option in _as_list(schema.get(word))]
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(reduce(_child, reference.split("/")[1:], parameters))
    return types


def _child(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, Mapping) else None


def _as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _loads(text: str) -> Any:
    value = json.loads(text, strict=False)  # models leave line breaks in strings unescaped
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # no client could be sent NaN or a lone surrogate
    return value
