"""Works out a dialect from how a template renders replies that we know."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from mlx_run.app.text.dialects import known
from mlx_run.app.text.dialects.dialect import (
    CDATA,
    GAP,
    MARK,
    THINK,
    Body,
    CallForm,
    Dialect,
    Envelope,
    Reasoning,
    Tags,
    ends_with,
    is_telling,
    marks,
)
from mlx_run.app.text.dialects.literals import leading_literal

# What the known replies say. No template has these words of its own.
ANSWER, THOUGHT = "Zanswerz", "Zthoughtz"
NAMES, IDS = ("zfirstz", "zsecondz"), ("zidfirstz", "zidsecndz")
KEYS, WORD, NUMBER = ("zakeyz", "zbkeyz"), "Zwordz", 7531
ARGUMENTS = ({KEYS[0]: WORD, KEYS[1]: NUMBER}, {KEYS[1]: NUMBER, KEYS[0]: WORD})

_REASONING_TAG = re.compile(r"</([\w:]*(?:think|thought|reason)\w*)>")
_VARYING = re.compile("|".join([*IDS, r"(?<![\w#])[012](?!\w)"]))


class Samples(NamedTuple):
    """Renderings from the end of the user's message on. One that the template cannot give is empty."""

    prompt: str
    earlier_answer: str
    """With another turn after it, where templates write the least."""
    last_answer: str
    reasoned: str
    """THOUGHT and then ANSWER, or else THOUGHT and then a call."""
    calls: str
    """Two if the template takes two."""


def derive(samples: Samples, source: str, tokens: Collection[str], stops: Collection[str]) -> Dialect:
    """`tokens` and `stops` are the spellings of the vocabulary's added tokens, and of those that end a reply."""
    if known.HARMONY_SIGN in source:
        return known.HARMONY
    head = samples.earlier_answer.partition(ANSWER)[0]
    turn_end = samples.last_answer.partition(ANSWER)[2]
    answer_start = "" if samples.prompt.rstrip().endswith(marks(head)[-1:] or "") else _own(head, samples.prompt, head)

    shown = _reasoning(samples, head, answer_start)
    shown = shown if shown and is_telling(shown.start) else None  # an answer may begin with mere punctuation
    named = [found for sign, found in known.REASONINGS.items() if sign in source]
    named += [(Reasoning(f"<{tag}>", f"</{tag}>"), ()) for tag in _REASONING_TAG.findall(source)]
    guessed = [found for sign, found in known.REASONINGS.items() if sign in tokens]
    reasoning, framing = (named or guessed or [(THINK, ())])[0]
    reasoning = shown or reasoning
    if answer_start := _after_reasoning(answer_start, reasoning):
        framing = (answer_start, *([shown.end] if shown else []), *marks(_before(turn_end, stops))[:1])

    calls = _after_reasoning(_own(samples.calls, samples.prompt, head), reasoning)
    written = _form(calls, turn_end, stops)
    if written and CDATA[0] in source:
        written = replace(written, tags=replace(written.tags, may_wrap=True))
    asked = next((forms for sign, forms in known.FORMS.items() if sign in source or sign in tokens), (known.HERMES,))
    if written and any(word in repr(written) for word in (*NAMES, *KEYS, WORD)):  # its markers vary with the call
        written = None
    if written and asked[0].between == ", " and marks(written.opening)[:1] == marks(asked[0].opening)[:1]:
        written = written if asked[0].body is Body.KEYWORDS else None  # Ollama's write these lists carelessly
    forms = (written,) if written else asked
    reasons = bool(shown or named)
    return Dialect(
        forms, reasoning, reasons, reasons and not ends_with(samples.prompt, reasoning.start), answer_start, framing
    )


def _shared_start(text: str, other: str) -> int:
    """The length of the whole marks with which both begin."""
    length = 0
    for ours, theirs in zip(MARK.finditer(text), marks(other), strict=False):
        if ours[0] != theirs:
            break
        length = ours.end()
    return length


def _without_shared_end(text: str, other: str) -> str:
    for ours, theirs in zip(reversed([*MARK.finditer(text)]), reversed(marks(other)), strict=False):
        if ours[0] != theirs:
            break
        text = text[: ours.start()]
    return text


def _before(text: str, endings: Collection[str]) -> str:
    return text[: min((text.index(ending) for ending in endings if ending in text), default=None)]


def _own(turn: str, prompt: str, head: str) -> str:
    """What the model writes of a turn. `head` is what stands before an answer, perhaps with a marker of its own."""
    if prompt and turn.startswith(prompt):
        return turn[len(prompt) :]
    return turn[_shared_start(turn, prompt if turn is head else head) :].lstrip()


def _after_reasoning(text: str, reasoning: Reasoning) -> str:
    """Without the empty reasoning that some templates put first."""
    _, end, rest = text.partition(reasoning.end.strip())
    return (rest if end else text).lstrip()


def _reasoning(samples: Samples, head: str, answer_start: str) -> Reasoning | None:
    before, found, after = samples.reasoned.partition(THOUGHT)
    if not (found and marks(before) and (first := MARK.search(after))):
        return None
    start = _own(before, head, head).lstrip()
    if not start and marks(head) == marks(before):  # only the prompt opens it
        start = samples.prompt[_shared_start(samples.prompt, before) :].lstrip()
    start = start or before[before.rfind(marks(before)[-1]) :]  # or every turn does
    if ANSWER not in after:
        return Reasoning(start, after[: first.end()])
    end = after.partition(ANSWER)[0]
    shorter = _without_shared_end(end, answer_start)
    return Reasoning(start, shorter if shorter.strip() else end) if end.strip() else None


def _form(text: str, turn_end: str, stops: Collection[str]) -> CallForm | None:
    first = _call(text, 0, 0)
    if not first:
        return None
    form, start, end = first
    between, sorts_keys = None, False
    if second := _call(text, end, 1):
        between, end = _glue(text[end : second[1]]), second[2]
        sorts_keys = text.index(KEYS[0], second[1]) < text.index(KEYS[1], second[1])
    closing = _before(_without_shared_end(text[end:], turn_end), stops).rstrip()
    if form.body is Body.TAGS:
        # A value's closing tag is what the last value has after it too.
        after_value = form.tags.after_value[: _shared_start(form.tags.after_value, closing)]
        before_key = form.tags.after_value[len(after_value) :]
        if not (marks(after_value) and marks(before_key) and marks(form.tags.before_string)):
            return None
        after_name = _without_shared_end(form.after_name, before_key).rstrip()
        form = replace(
            form, after_name=after_name, tags=replace(form.tags, before_key=before_key, after_value=after_value)
        )
        closing, between = closing[len(after_value) :], between and between[len(after_value) :]
    if form.body is Body.ENVELOPE and between is not None and not between.strip():  # no model runs objects together
        is_list = text[:start].rstrip().endswith("[")
        between = ", " if is_list else f"{closing}\n{text[:start] if closing else ''}"
    return replace(form, opening=_glue(text[:start]), between=between, closing=_glue(closing), sorts_keys=sorts_keys)


def _call(text: str, start: int, which: int) -> tuple[CallForm, int, int] | None:
    """The syntax of one known call, where it starts and where it ends."""
    name = text.find(NAMES[which], start)
    places = [text.find(str(word), start) for word in (KEYS[0], WORD, KEYS[1], NUMBER)]
    if min(name, *places) < 0:
        return None
    key, word, other_key, number = places
    first_key, name_end = min(key, other_key), name + len(NAMES[which])
    last = max(word + len(WORD), number + len(str(NUMBER)))
    brace = text.rfind("{", start, first_key)
    quote = text[key + len(KEYS[0]) : word].lstrip(":= ")
    value, length = leading_literal(text[brace:], quote if text[key - 1] not in "\"'" else "")
    for outer in (found.start() for found in re.compile("{").finditer(text, start, min(name, brace))):
        if (size := leading_literal(text[outer:])[1]) and outer + size > max(last, name_end):
            parts = (text[outer:name], text[name_end:brace], text[brace + length : outer + size])
            envelope = Envelope(*map(_glue, parts)) if name < brace and value == ARGUMENTS[0] else Envelope()
            return CallForm(Body.ENVELOPE, "", envelope=envelope), outer, outer + size
    if name > first_key:
        return None
    if brace >= name_end and value == ARGUMENTS[0]:
        quote = "" if text[key - 1] in "\"'" else quote
        return CallForm(Body.OBJECT, "", after_name=_glue(text[name_end:brace]), quote=quote), name, brace + length
    if text[name_end:first_key].strip() == "(" and ")" in text[last:]:
        return CallForm(Body.KEYWORDS, "", quote=quote), name, text.index(")", last) + 1
    tags = Tags(
        before_string=text[key + len(KEYS[0]) : word],
        before_other=text[other_key + len(KEYS[1]) : number],
        after_value=text[word + len(WORD) : other_key],
    )
    return CallForm(Body.TAGS, "", after_name=_glue(text[name_end:first_key]), tags=tags), name, last


def _glue(text: str) -> str:
    return _VARYING.sub(GAP, text)
