"""Translates the Go templates of Ollama's models into Jinja.

The result is plain Jinja, so it runs under the same limits as any other template, and in a converted folder too.
"""

import json
import re
from dataclasses import dataclass, field
from importlib.resources import files

from mlx_run.errors import UnsupportedError

_QUOTED = r""""(?:\\.|[^"\\\n])*"|`[^`]*`"""
_ACTION = re.compile(rf"\{{\{{(-\s)?\s*+(/\*.*?\*/|(?:{_QUOTED}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"{_QUOTED}|:=|[=|(,]|\)[\w.]*|[^\s=|(),:]+|\S")
_MAX_CHARACTERS = 50_000

_GLOBALS = {"System", "Messages", "Tools", "Prompt", "Response", "Suffix", "Think", "ThinkLevel", "IsThinkSet"}
# Go's fields, by their keys in OpenAI's shapes, each with the value that it has when absent.
_FIELDS = (
    {name: (name, '""') for name in _GLOBALS}
    | {name: (name.lower(), '""') for name in ("Role", "Content", "Name", "Description", "Type", "ID")}
    | {name: (name.lower(), "{}") for name in ("Function", "Parameters", "Properties", "Arguments", "Items")}
    | {name: (name.lower(), "[]") for name in ("Required", "Enum", "Images")}
    | {"Thinking": ("reasoning_content", '""'), "ToolCalls": ("tool_calls", "[]"), "Index": ("index", "0")}
    | {"ToolName": ("name", '""'), "ToolCallID": ("tool_call_id", '""'), "AnyOf": ("anyOf", "[]")}
)
_OPERATORS = {"and": "and", "or": "or", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}


def jinja_from_go(source: str) -> str:
    try:
        if len(source) > _MAX_CHARACTERS:
            raise ValueError(f"it is over {_MAX_CHARACTERS:,} characters long")
        parts = _parts(source)
        words = {name for part in parts if isinstance(part, list) for word in part for name in word.split(".")}
        if "Messages" in words:
            root = "dict(go.root, Tools=tools or [])" if "Tools" in words else "go.root"
            return f"{template_file('go_prelude')}{_macro('go_body', parts)}{{{{- go_body({root}) -}}}}"
        # An older template writes one exchange at a time. The last one stops where the response would be.
        parts += [] if "Response" in words else [[".Response"]]
        turns = _macro("go_turn", parts) + _macro("go_last_turn", parts, until_response=True)
        return template_file("go_prelude") + turns + template_file("go_turns")
    except (ValueError, IndexError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "an action is incomplete or nested too deeply"
        raise UnsupportedError(f"its template cannot be translated: {cause}") from None


def template_file(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.jinja").read_text("utf-8").rstrip("\n")


def literal(value: object) -> str:
    """Strings, and lists and dicts of them, as Jinja writes them."""
    return json.dumps(value, ensure_ascii=False)


def _parts(source: str) -> list[str | list[str]]:
    """Texts, and the words of the actions between them."""
    parts: list[str | list[str]] = []
    at, trims = 0, False
    while True:
        start = source.find("{{", at)
        text = source[at:start] if start >= 0 else source[at:]
        text = text.lstrip(" \t\r\n") if trims else text
        if start < 0:
            return [*parts, text]
        if not (action := _ACTION.match(source, start)):
            raise ValueError("an action is not closed")
        parts.append(text.rstrip(" \t\r\n") if action[1] else text)
        if not action[2].startswith("/*"):
            parts.append(_WORD.findall(action[2]))
        at, trims = action.end(), bool(action[3])


def _macro(name: str, parts: list[str | list[str]], *, until_response: bool = False) -> str:
    writer, is_cut = _Writer(), False
    for part in parts:
        if isinstance(part, list) and part[0] in ("if", "else", "with", "range", "end", "break", "continue"):
            writer.control(part)
        elif not is_cut:
            writer.output(part)
            is_cut = until_response and isinstance(part, list) and any(word.endswith(".Response") for word in part)
    if len(writer.blocks) > 1:
        raise ValueError("an {{ end }} is missing")
    return f"{{%- macro {name}(root) -%}}{''.join(writer.code)}{{%- endmacro -%}}"


@dataclass
class _Block:
    dot: str
    ending: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    is_chained: bool = False
    """Opened by `else if` or `else with`, so one `end` closes it and the block around it."""


class _Writer:
    """Every variable is an attribute of one namespace, since a plain Jinja one cannot be assigned to from a loop."""

    def __init__(self) -> None:
        self.code: list[str] = []
        self.blocks = [_Block("root", variables={"$": "root"})]

    def output(self, part: str | list[str]) -> None:
        if isinstance(part, str):
            self.code += [f"{{{{ {literal(part)} }}}}"] * bool(part)
        elif part[1:2] in (["="], [":="]):
            self._value(part)
        else:
            self.code.append(f"{{{{ go_text({self._value(part)}) }}}}")

    def control(self, words: list[str], is_chained: bool = False) -> None:
        keyword, *rest = words
        if keyword in ("break", "continue"):
            self._tag(keyword)
        elif keyword in ("end", "else") and len(self.blocks) == 1:
            raise ValueError(f"an {{{{ {keyword} }}}} belongs to nothing")
        elif keyword == "end":
            self._tag((block := self.blocks.pop()).ending)
            if block.is_chained:
                self.control(words)
        elif keyword == "else":
            self._tag("else")
            self.blocks[-1].dot = self.blocks[-2].dot
            if rest:
                self.control(rest, is_chained=True)
        else:
            self.blocks.append(block := _Block(self.blocks[-1].dot, "endif", is_chained=is_chained))
            if keyword == "range":
                self._range(rest, block)
            else:
                self._tag(f"if {(value := self._kept(self._value(rest)))}")
                block.dot = value if keyword == "with" else block.dot

    def _range(self, words: list[str], block: _Block) -> None:
        names = words[: words.index(":=") : 2] if ":=" in words[:4] else []
        items, key = self._kept(f"{_items(self._value(words[2 * len(names) :]))} or []"), f"key{len(self.code)}"
        self._tag(f"for {key} in ({items}|sort(case_sensitive=true) if {items} is mapping else range({items}|length))")
        block.dot, block.ending = f"{items}[{key}]", "endfor"
        block.variables = {name: self._kept(value) for name, value in zip(names[::-1], (block.dot, key), strict=False)}

    def _tag(self, statement: str) -> None:
        self.code.append(f"{{% {statement} %}}")

    def _kept(self, value: str) -> str:
        self._tag(f"set {(name := f'go.value{len(self.code)}')} = {value}")
        return name

    def _variable(self, name: str) -> str:
        for block in reversed(self.blocks):
            if name in block.variables:
                return block.variables[name]
        raise ValueError(f"{name:.40} is not defined")

    def _value(self, words: list[str]) -> str:
        """Of a pipeline, which may be given to a variable."""
        assigns = words[1:2] in (["="], [":="])
        value = self._pipeline(rest := words[:1:-1] if assigns else words[::-1])
        if rest:
            raise ValueError("a parenthesis closes nothing")
        if not assigns:
            return value
        if words[1] == ":=":
            self.blocks[-1].variables[words[0]] = self._kept(value)
        else:
            self._tag(f"set {self._variable(words[0])} = {value}")
        return self._variable(words[0])

    def _pipeline(self, rest: list[str]) -> str:
        """Takes words from the end of `rest`, up to a closing parenthesis."""
        piped: list[str] = []
        while True:
            function = rest.pop() if rest[-1].isidentifier() and rest[-1] not in _CONSTANTS else None
            arguments = []
            while rest and rest[-1][0] not in "|)":
                arguments.append(self._operand(rest))
            if not function and len(arguments + piped) != 1:
                raise ValueError("it calls what is not a function")
            piped = [_call(function, arguments + piped) if function else arguments[0]]
            if not rest or rest[-1] != "|":
                return piped[0]
            rest.pop()

    def _operand(self, rest: list[str]) -> str:
        word = rest.pop()
        if word[0] in '"`':
            return literal(json.loads(word, strict=False) if word[0] == '"' else word[1:-1])
        if word in _CONSTANTS or re.fullmatch(r"-?[0-9]+", word):
            return _CONSTANTS.get(word) or str(int(word))
        if word.isidentifier():
            return _call(word, [])
        if word == "(":
            value, word = self._pipeline(rest), rest.pop()
        else:
            value = self.blocks[-1].dot if word[0] == "." else self._variable(word.partition(".")[0])
        for name in filter(None, word.split(".")[1:]):
            if name not in _FIELDS:
                raise ValueError(f"the field .{name:.40} is unknown")
            value = '{}.get("{}", {})'.format(value, *_FIELDS[name])
        return value


def _items(value: str) -> str:
    """To Go a property's type is always a list, which prints as a word if it has one item."""
    return f"([{value}]|select|list if {value} is string else {value})" if value.endswith('("type", "")') else value


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case _, [_, _, *_] if function in _OPERATORS:
            return f"({f' {_OPERATORS[function]} '.join(arguments)})"
        case "eq", [value, *others] if others:
            return f"({value} in [{', '.join(others)}])"
        case "not", [value]:
            return f"(not {value})"
        case "len", [value]:
            return f"({_items(value)}|length)"
        case "index", [value, *keys]:
            return _items(value) + "".join(f"[{key}]" for key in keys)
        case "slice", [value, *bounds] if len(bounds) <= 2:
            return f"{value}[{':'.join([*bounds, '', ''][:2])}]"
        case "json" | "toTypeScriptType", [value]:
            return f"go_{function}({value})"
        case "print", [_, *_]:
            return f"({' ~ '.join(f'go_text({value})' for value in arguments)})"
        case "printf", [form, *values] if re.fullmatch(r'"([^%]|%%|%\*?[sdv])*"', form):
            verbs = "".join(re.findall(r"%(?:%|(\*?.))", form))  # a * takes the width, as a number
            given = (value if verb == "*" else f"go_text({value})" for verb, value in zip(verbs, values, strict=False))
            form = re.sub(r"(%%)|(%\*?)[dv]", lambda found: found[1] or f"{found[2]}s", form)
            return f"({form}|format({', '.join(given)}))"
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
        case "yesterdayDate", _:
            return "go_yesterday()"
    raise ValueError(f"`{function:.40}` with {len(arguments)} arguments is not supported")
