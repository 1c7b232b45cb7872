"""Reads tool calls in any form, and passes their arguments on as JSON while they arrive."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mlx_run.app.text.dialects.cursor import Cursor, MalformedError, Waiting, run_without
from mlx_run.app.text.dialects.dialect import CDATA, GAP, Body, CallForm, Marks, is_telling, marks
from mlx_run.app.text.dialects.literals import Literals, leading_literal, quoted
from mlx_run.app.text.schemas import json_type, property_types

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = ("type", "id", "tool_call_id")
_NAME_CHARACTER = re.compile(r"[\w.-]")


@dataclass
class OpenCall:
    name: str = ""
    """Empty until it is known."""
    arguments: list[str] = field(default_factory=list)
    """They join to its JSON so far."""


class Head(NamedTuple):
    """A way for a run of calls to begin: with all of a form's opening, or with its first tags left out."""

    form: CallForm
    marks: Marks
    is_marked: bool
    """Whether it leaves no doubt that a call is meant."""

    @property
    def first_characters(self) -> Sequence[str]:
        """The empty string if it is the name that comes first."""
        return self.marks[0][0] if self.marks else "[{" if self.form.body is Body.ENVELOPE else [""]


def heads(form: CallForm, *, is_own: bool = False) -> Iterator[Head]:
    """More may be missing from the model's own form than from another."""
    opening = marks(form.opening)
    if form.body is Body.ENVELOPE and opening[-1:] == ("[",):  # one call or a list, whichever the template writes
        opening = opening[:-1]
    for start in range(len(opening)):
        if not start or opening[start][0] in "<[":
            yield Head(form, opening[start:], is_telling(opening[start:]))
        elif start == len(opening) - 1:
            yield Head(form, opening[start:], False)
            if is_own:  # or it is that word that is missing
                yield Head(form, opening[:start], is_telling(opening[:start]))
    if not opening or form.body is Body.ENVELOPE:
        yield Head(form, (), False)
    elif is_own and opening[-1][-1] in ">]":
        yield Head(form, (), is_telling(form.after_name + form.tags.before_key))
    if not opening and form.body is not Body.ENVELOPE and form.between:
        yield Head(form, marks(form.between), is_telling(form.between))


class CallReader:
    """Its readers raise MalformedError."""

    def __init__(self, cursor: Cursor, form: CallForm, tools: Mapping[str, Mapping[str, Any]]) -> None:
        self._cursor, self._form, self._tools = cursor, form, tools
        self._names = sorted(tools, key=len, reverse=True)
        self._closers = [(mark,) for mark in marks(form.closing) if is_telling(mark)]
        name_key, arguments_key = form.envelope.keys
        self._name_keys, self._argument_keys = (
            (*_NAME_KEYS, name_key or "name"),
            (*_ARGUMENT_KEYS, arguments_key or "args"),
        )
        self._is_keyed_by_name = not name_key
        self._in_list = False
        _, gap, after_id = form.after_name.rpartition(GAP)  # models leave out an id's marker along with the id
        self._after_name = marks(gap + after_id)

    def begins(self, opening: Marks) -> Waiting[int | None]:
        """The offset of a call, if `opening` and then one come next. Nothing is taken."""
        cursor, form = self._cursor, self._form
        if (start := (yield from cursor.find(opening))) is None:
            return None
        if form.body is Body.ENVELOPE:
            keys = (*self._name_keys, *self._argument_keys, *_OTHER_KEYS, "function")
            brace = yield from cursor.find_any([("{",), ("[", "{")], start)
            if brace is None or (key := (yield from cursor.find_any([('"',), ("'",)], brace))) is None:
                return None
            options = self._names if self._is_keyed_by_name else ()
            return None if (yield from cursor.find_any([(each,) for each in (*keys, *options)], key)) is None else start
        if not (name := (yield from self._name(start))):
            return None
        body = {Body.OBJECT: "{", Body.KEYWORDS: "("}.get(form.body, form.tags.before_key)
        followers = [self._after_name + each for each in (marks(body), *self._closers)]
        return None if (yield from cursor.find_any(followers, name[1])) is None else start

    def read(self, call: OpenCall) -> Waiting[None]:
        """From the offset that `begins` gave."""
        cursor, form = self._cursor, self._form
        if form.body is Body.ENVELOPE:
            self._in_list |= yield from cursor.accept("[")
            yield from self._envelope(call)
            return
        name = yield from self._name(0)
        assert name
        call.name = name[0]
        cursor.take(name[1])
        yield from cursor.expect(*self._after_name)
        if form.body is not Body.TAGS and (yield from cursor.accept("(" if form.body is Body.KEYWORDS else "{")):
            punctuation = "=)" if form.body is Body.KEYWORDS else ":}"
            yield from Literals(cursor, call.arguments.append, form.quote).members(*punctuation)
        else:
            yield from self._tagged(call)

    def goes_on(self) -> Waiting[bool]:
        """Takes what stands before the run's next call, if there is one."""
        options = [] if self._form.between is None else [marks(self._form.between)]
        for between in options + [(",",), (";",), ()] * (self._form.body is Body.ENVELOPE):
            if (start := (yield from self.begins(between))) is not None:
                self._cursor.take(start)
                return True
        return False

    def close(self, *, is_sure: bool) -> Waiting[bool]:
        """Takes as much of the closing as is there, and says whether that included a tag."""
        cursor, closed = self._cursor, False
        if is_sure and self._form.body is Body.ENVELOPE:
            yield from cursor.accept("}")  # one too many
        if self._in_list:
            yield from cursor.accept("]")
        self._in_list = False
        twins = [f"</{mark[1:]}" for mark in marks(self._form.opening)[:1] if not self._closers]
        for mark in (*marks(self._form.closing), *twins):
            if mark != GAP and (yield from cursor.accept(mark)):
                closed |= is_telling(mark)
        return closed

    def _name(self, offset: int) -> Waiting[tuple[str, int] | None]:
        """A tool's name, and the offset after it."""
        offset = yield from self._cursor.past(offset=offset)
        for name in self._names:
            if (yield from self._cursor.has(name, offset)):
                follower = yield from self._cursor.character(offset + len(name))
                return None if _NAME_CHARACTER.match(follower) else (name, offset + len(name))
        return None

    def _is_closing(self, offset: int = 0) -> Waiting[bool]:
        cursor = self._cursor
        return (yield from cursor.find_any(self._closers, offset)) is not None or (yield from cursor.finishes(offset))

    def _envelope(self, call: OpenCall, *, is_inner: bool = False) -> Waiting[None]:
        cursor = self._cursor
        yield from cursor.expect("{")
        while not (yield from cursor.accept("}")):
            if call.name and call.arguments and (yield from self._is_closing()):  # the last brace is missing
                return
            key = yield from Literals(cursor, str).key()
            yield from cursor.expect(":")
            if self._is_keyed_by_name and key in self._tools and not call.name:
                call.name, key = key, _ARGUMENT_KEYS[0]
            if key == "function" and not is_inner and (yield from cursor.find(("{",))):
                yield from self._envelope(call, is_inner=True)
            elif key in self._argument_keys and not call.arguments:
                yield from self._arguments(call)
            elif key in (*self._name_keys, "function") and not call.name:
                if (name := (yield from Literals(cursor, str).key())) not in self._tools:
                    raise MalformedError
                call.name = name
            elif key in _OTHER_KEYS:
                yield from Literals(cursor, str).key()
            else:
                raise MalformedError
            yield from cursor.accept(",")
        if not call.name:
            raise MalformedError
        if not (call.arguments or is_inner):
            call.arguments.append("{}")

    def _arguments(self, call: OpenCall) -> Waiting[None]:
        if (yield from self._cursor.accept("{")):
            yield from Literals(self._cursor, call.arguments.append).members(":", "}")
            return
        parts: list[str] = []
        yield from Literals(self._cursor, parts.append).value()
        text = json.loads("".join(parts)) or "{}"  # OpenAI's shape: the object inside a string
        value, length = leading_literal(text) if isinstance(text, str) else (None, 0)
        if not isinstance(value, dict) or text[length:].strip():
            raise MalformedError
        call.arguments.append(json.dumps(value, ensure_ascii=False))

    def _tagged(self, call: OpenCall) -> Waiting[None]:
        cursor, tags, write = self._cursor, self._form.tags, call.arguments.append
        parameters, given = self._tools[call.name].get("parameters"), set[str]()

        def is_missing(key: str) -> bool:
            return key not in given and bool(property_types(parameters, key))

        write("{")
        while tags.before_key and (yield from cursor.accept(*marks(tags.before_key))):
            key = cursor.take((yield from cursor.past(run_without(marks(tags.before_string)[0][0] + "<")))).strip()
            write(f"{', ' * bool(given)}{quoted(key)}: ")
            given.add(key)
            types = property_types(parameters, key)
            if not (yield from cursor.accept(*marks(tags.before_string))):
                yield from cursor.expect(*marks(tags.before_other))
                types = {"null"}  # whatever it is, it is no string
            elif tags.before_string != tags.before_other:
                types = {"string"}
            padding = tags.before_string[len(tags.before_string.rstrip()) :]
            is_padded = yield from cursor.has(padding)
            cursor.take(len(padding) * is_padded)
            if tags.may_wrap and (yield from cursor.accept(CDATA[0])):
                ending = CDATA[1] + tags.after_value
                yield from self._value(write, {"string"}, ending, partial(self._exactly, ending))
            else:
                yield from self._value(write, types, tags.after_value, partial(self._value_end, is_padded, is_missing))
        if not (yield from self._is_closing()):
            raise MalformedError
        write("}")

    def _value(
        self, write: Callable[[str], None], types: set[str], ending: str, find_end: Callable[[], Waiting[int | None]]
    ) -> Waiting[None]:
        """What can only be a string is passed on as it comes; anything else is read once it is whole."""
        cursor, parts = self._cursor, list[str]()
        is_string = types - {"null"} == {"string"}
        for word in ("null", "None") if "null" in types else ():
            is_string &= not (yield from cursor.has(word))
        add = (lambda text: write(quoted(text)[1:-1])) if is_string else parts.append
        write('"' * is_string)
        plain = run_without(ending[0] + ending.lstrip()[0])
        while (end := (yield from find_end())) is None:
            if not (character := cursor.take(1)):
                raise MalformedError
            add(character)
            yield from cursor.copy(plain, add)
        cursor.take(end)
        write('"' if is_string else json.dumps(_typed("".join(parts), types), ensure_ascii=False))

    def _exactly(self, ending: str) -> Waiting[int | None]:
        return len(ending) if (yield from self._cursor.has(ending)) else None

    def _value_end(self, is_padded: bool, is_missing: Callable[[str], bool]) -> Waiting[int | None]:
        """A value may quote its own closing tag: the real one stands as the template sets it, before what is next."""
        cursor, tags = self._cursor, self._form.tags
        tag = tags.after_value.lstrip()
        padding = tags.after_value[: -len(tag)]
        on_own_line = bool(padding) and (yield from cursor.has(padding))
        offset = len(padding) * on_own_line
        if (yield from cursor.has(tag, offset)):
            end = offset + len(tag)
            if padding and is_padded and not on_own_line and not (yield from cursor.has("\n", end)):
                return None
            is_followed = (yield from cursor.find(marks(tags.before_key), end)) or (yield from self._is_closing(end))
            return end if is_followed else None
        if not on_own_line or (yield from cursor.character(offset)) != tag[0]:
            return None
        # The tag was left out, if the reply ends with the call or another parameter of the tool begins.
        closed = yield from cursor.find(marks(self._form.closing), offset)
        if closed and (yield from cursor.finishes(closed)):
            return 0
        if start := (yield from cursor.find(marks(tags.before_key), offset)):
            key = ""
            while _NAME_CHARACTER.match(character := (yield from cursor.character(start + len(key)))):
                key += character
            return 0 if is_missing(key) else None
        return None


def _typed(text: str, types: set[str]) -> Any:
    """Strings are written bare and other values as literals, so only the schema can tell 123 from "123"."""
    value, length = leading_literal(text)
    if not length or text[length:].strip():
        return text
    fits = not isinstance(value, str) and json_type(value) & types
    if fits or (types and "string" not in types):
        return value
    with suppress(ValueError):  # where nothing is declared, "(1)" and "None" are more likely words than Python
        return text if types else json.loads(text, strict=False)
    return value if text.lstrip()[0] in "[{" else text
