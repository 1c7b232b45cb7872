"""Turns a reply's tokens, one at a time, into reasoning, answer and tool calls."""

import codecs
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mlx_run.app.exchange.reply import CallPart, Piece, ToolCall
from mlx_run.app.text.dialects.calls import CallReader, Head, OpenCall, heads
from mlx_run.app.text.dialects.cursor import Cursor, MalformedError, Waiting, run_without
from mlx_run.app.text.dialects.dialect import Dialect, is_telling, marks
from mlx_run.app.text.dialects.known import COMMON_FORMS, PLAIN, RELATED_FORMS
from mlx_run.app.text.replies.scanning import Scanner, Trimmer
from mlx_run.app.text.schemas import Schema
from mlx_run.app.text.tokenizer import Tokenizer
from mlx_run.errors import SchemaError

# A call is held until it is whole or has this many characters, so that a short one that goes wrong is only text.
HELD_CHARACTERS = 200

_BREAKS = "\n.:!"  # after one of these, a call may begin with nothing but its name


@dataclass(frozen=True)
class Expected:
    """What the request and the prompt say of a reply."""

    dialect: Dialect = PLAIN
    is_chat: bool = False
    in_reasoning: bool = False
    is_past_reasoning: bool = True
    is_continued: bool = False
    said: str = ""
    """The answer so far, in a message that the reply continues."""
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    arguments: Mapping[str, Schema] = field(default_factory=dict)
    """Of the tools whose calls must fit."""
    must_call: bool = False
    one_call: bool = False
    answer: Schema | None = None


class ReplyParser:
    """Stop strings apply to the answer's text. A control token counts as its spelling, which only a call may show."""

    def __init__(self, tokenizer: Tokenizer, expected: Expected, stop: Sequence[str] = ()) -> None:
        self.stop_string: str | None = None
        self.done = False
        """Whether the reply must end: at a stop string, after its one call, or at a call that does not fit."""
        self._tokenizer, self._expected, self._stop = tokenizer, expected, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = expected.is_chat and not expected.is_continued and tokenizer.adds_space
        self._controls: set[str] = set()
        self._stops, self._answer_end, self._reasoning_end = Scanner(stop), Trimmer(), Trimmer()
        self._strips_answer = expected.answer is not None and not expected.said
        self._strips_reasoning = not expected.is_continued
        self._has_begun = False
        self._answer: list[str] = []
        self._pieces: list[Piece] = []
        self._said: list[str] = []
        self._thought: list[str] = []
        self._error: SchemaError | None = None

        self._open: OpenCall | None = None
        self._open_length = self._sent_parts = self._counted_parts = self._index = self._call_count = 0

        self._cursor = Cursor()
        self._heads: dict[str, list[tuple[Head, CallReader]]] = defaultdict(list)
        own = expected.dialect.forms
        related = RELATED_FORMS.get("".join(marks(own[0].opening)[:1]), ())
        for form in dict.fromkeys((*own, *COMMON_FORMS, *related)) if expected.tools else ():
            reader = CallReader(self._cursor, form, expected.tools)
            for head in heads(form, is_own=form in own):
                for character in head.first_characters:
                    self._heads[character].append((head, reader))
        self._reading = self._read()

    def feed(self, token: int) -> Piece:
        if self.done:
            return Piece()
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if token in self._tokenizer.control_ids:
            spelling = self._tokenizer.token_bytes(token).decode()
            if spelling in self._stop:
                rest = self.finish(whole=True)
                self.stop_string = self.stop_string or spelling
                return rest
            self._controls.add(spelling)
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self._cursor.push(text)
        return self._advance()

    def finish(self, *, whole: bool) -> Piece:
        """What was held back. The bytes of a character that the reply cut in half are dropped.

        Only in a `whole` reply, one that no limit cut short, are missing closing tags forgiven.
        """
        if self.done:
            return Piece()
        self._cursor.ended, self._cursor.is_whole = True, whole
        piece = self._advance()
        self.done = True
        return piece

    def misfit(self) -> SchemaError | None:
        """Why a whole reply is not what was asked for."""
        if self._error or self._call_count:
            return self._error
        if self._expected.must_call:
            return SchemaError("The model made no whole tool call, though tool_choice requires one. Try again.")
        schema = self._expected.answer
        return schema.misfit(self._expected.said + "".join(self._answer), "The reply") if schema else None

    def _advance(self) -> Piece:
        next(self._reading, None)
        self._pass_text(last=self._cursor.ended)
        if self._open and self._open.name and not self.done:
            self._pass_arguments(self._open, last=False)
        pieces, self._pieces = self._pieces, []
        return pieces[0] if len(pieces) == 1 else Piece.joined(pieces) if pieces else Piece()

    # What has been read is passed on.

    def _pass_text(self, *, last: bool, before_call: bool = False) -> None:
        if self._thought:
            reasoning = self._without_controls("".join(self._thought))
            self._thought.clear()
            reasoning = reasoning.lstrip() if self._strips_reasoning else reasoning
            self._strips_reasoning &= not reasoning
            self._pieces.append(Piece(reasoning=self._reasoning_end.feed(reasoning)))
        if self.done or not (self._said or last):
            return
        text = self._without_controls("".join(self._said), self._stop)
        self._said.clear()
        text = text.lstrip() if self._strips_answer and not self._has_begun else text
        self._has_begun |= bool(text.strip())
        text, self.stop_string, _ = self._stops.feed(text)
        self.done = self.stop_string is not None
        text = self._without_controls(text + self._stops.flush() if last else text)
        if self._expected.tools:  # whitespace before or after a call belongs to the call
            self._strips_answer &= not text.strip()
            text = self._answer_end.feed(text)
            held = self._answer_end.flush() if last or self.done else ""
            text += "" if (before_call or self._strips_answer) and not self.done else held
        if text:
            self._answer.append(text)
            self._pieces.append(Piece(text=text))

    def _without_controls(self, text: str, stop: Sequence[str] = ()) -> str:
        for spelling in self._controls:
            if spelling in text and not any(spelling in string for string in stop):
                text = text.replace(spelling, "")
        return text

    def _pass_arguments(self, call: OpenCall, *, last: bool) -> None:
        self._open_length += sum(map(len, call.arguments[self._counted_parts :]))
        self._counted_parts = len(call.arguments)
        # A client takes JSON that is closed for a whole call, so a closing brace waits.
        end = len(call.arguments) - (not last and call.arguments[-1:] == ["}"])
        if not (last or (self._open_length >= HELD_CHARACTERS and end > max(self._sent_parts, 1))):
            return
        if not self._sent_parts:
            self._pass_text(last=True, before_call=True)
        if not self.done:
            text = "".join(call.arguments[self._sent_parts : end])
            part = CallPart(self._index, "" if self._sent_parts else call.name, text, last)
            calls = (ToolCall(call.name, json.loads("".join(call.arguments))),) if last else ()
            self._pieces.append(Piece(tool_calls=calls, call_parts=(part,)))
            self._sent_parts = end

    def _pass_call(self, call: OpenCall) -> None:
        if not self.done and (schema := self._expected.arguments.get(call.name)):
            self._error = schema.misfit("".join(call.arguments), f"The call of {call.name}")
            self.done = self._error is not None
        if not self.done:
            self._pass_arguments(call, last=True)
            self._call_count += 1
            self._strips_answer = True
            self.done |= self._expected.one_call
        self._close_call()

    def _close_call(self) -> None:
        self._index += bool(self._sent_parts)
        self._open, self._open_length, self._sent_parts, self._counted_parts = None, 0, 0, 0

    # The reply is read as if it were whole.

    def _read(self) -> Waiting[None]:
        cursor, dialect = self._cursor, self._expected.dialect
        if self._expected.in_reasoning:
            if not self._expected.is_continued:  # the prompt has opened it, and the model may do so again
                yield from cursor.accept(*marks(dialect.reasoning.start))
            yield from self._read_reasoning()
        framing = [marks(marker) for marker in dialect.framing]
        inner_framing = [each for each in framing if each[0][0] in "<["]
        if len(stray_end := marks(dialect.reasoning.end)) == 1:  # of reasoning that is off, or already closed
            framing.append(stray_end)
        start = marks(dialect.reasoning.start)
        may_resume = self._expected.is_chat and not self._expected.answer  # reasoning, with a control token
        breaks = _BREAKS if "" in self._heads else "\n"
        plain = run_without([*self._heads, *(each[0][0] for each in inner_framing), start[0][0], *breaks])
        is_fresh = self._expected.is_chat and not self._expected.said
        while True:
            yield from cursor.character()
            if (is_fresh or (may_resume and start[0] in self._controls)) and (yield from cursor.accept(*start)):
                self._strips_reasoning = True
                yield from self._read_reasoning()
            elif end := (yield from cursor.find_any(framing if is_fresh else inner_framing)):
                cursor.take(end)
                is_fresh = self._strips_answer = True
            elif (yield from self._read_calls(is_fresh=is_fresh, in_reasoning=False)):
                is_fresh = True
            elif is_fresh and (end := (yield from cursor.find_any((text,) for text in tuple(self._controls)))):
                cursor.take(end)
            elif character := (yield from cursor.character()):
                self._said.append(cursor.take(1))
                if character not in breaks:
                    yield from cursor.copy(plain, self._said.append)
                is_fresh = False
            else:
                return

    def _read_reasoning(self) -> Waiting[None]:
        cursor, dialect = self._cursor, self._expected.dialect
        end = marks(dialect.reasoning.end)
        others = (*(end[start:] for start in range(1, len(end))), marks(dialect.answer_start))  # if tags are left out
        ends = [end, *(each for each in others if each and each[0][0] == "<")]
        firsts = {each[0][0] for each in ends}
        plain = run_without([*self._heads, *firsts])
        self._strips_answer = True
        while character := (yield from cursor.character()):
            if character in firsts and (length := (yield from cursor.find_any(ends))):
                cursor.take(length)
                return
            if not character.isspace() and (yield from self._read_calls(is_fresh=False, in_reasoning=True)):
                continue
            self._thought.append(cursor.take(1))
            yield from cursor.copy(plain, self._thought.append)

    def _read_calls(self, *, is_fresh: bool, in_reasoning: bool) -> Waiting[bool]:
        """Whether anything was taken. What turns out to be no call is text."""
        if not self._heads:
            return False
        cursor = self._cursor
        starts_line = is_fresh or (yield from cursor.has("\n"))
        first = yield from cursor.character((yield from cursor.past()))
        may_be_name = starts_line or "".join(cursor.taken[-1:]).endswith(tuple(_BREAKS))
        for head, reader in self._heads.get(first, []) + self._heads.get("", []) * may_be_name:
            if (start := (yield from reader.begins(head.marks))) is None:
                continue
            # Without a marker it could be JSON that the model is showing, until its closing tag or the reply's end.
            is_bare_form = not marks(head.form.opening)
            is_sure = not in_reasoning and (head.is_marked or (is_fresh and is_bare_form))
            if in_reasoning and not head.is_marked:
                continue
            cursor.taken.clear()
            cursor.take(start)
            try:
                calls = yield from self._read_run(reader, is_sure)
                is_closed = yield from reader.close(is_sure=is_sure)
                if in_reasoning:  # the model may only be planning it, unless it has nothing more to say
                    end = yield from cursor.find(marks(self._expected.dialect.reasoning.end))
                    is_meant = yield from cursor.finishes(end or 0)
                else:
                    may_end = starts_line and not is_telling(head.form.closing)
                    is_meant = is_sure or is_closed or (may_end and (yield from cursor.finishes()))
                if not is_meant:
                    raise MalformedError
                for call in calls:
                    self._pass_call(call)
            except MalformedError:
                self._close_call()
                (self._thought if in_reasoning else self._said).extend(cursor.taken)
            return True
        return False

    def _read_run(self, reader: CallReader, is_sure: bool) -> Waiting[list[OpenCall]]:
        """The calls that are not passed on yet."""
        held = []
        while True:
            call = OpenCall()
            self._open = call if is_sure else None
            yield from reader.read(call)
            if is_sure:
                self._pass_call(call)
                self._cursor.taken.clear()
            else:
                held.append(call)
            if not (yield from reader.goes_on()):
                return held
