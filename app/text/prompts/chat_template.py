"""A model's chat template: what it takes and which dialect it speaks, both found by trial, and the prompts it gives."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from mlx_run.app.exchange.chat_options import EFFORTS
from mlx_run.app.text.control import BREAK
from mlx_run.app.text.dialects.deriving import ANSWER, ARGUMENTS, IDS, KEYS, NAMES, THOUGHT, WORD, Samples, derive
from mlx_run.app.text.dialects.dialect import Dialect, Reasoning, ends_with, marks
from mlx_run.app.text.prompts.history import (
    ID_RULES,
    REASONING_PLACES,
    Abilities,
    CallStyle,
    Json,
    Plainest,
    fitted,
    plainer_tools,
    with_system,
    with_tools_as_text,
)
from mlx_run.app.text.prompts.preambles import has_preamble, with_preambles
from mlx_run.app.text.prompts.template import TemplateFailedError, TemplateRefusedError, render

_CUT = f"{BREAK[::-1]}z"  # ends a message that is to be continued
_PROPERTIES = {KEYS[0]: {"type": "string", "description": "A."}, KEYS[1]: {"type": "integer", "description": "B."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(KEYS)}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "C.", "parameters": _PARAMETERS}} for name in NAMES
]
_QUESTION = "Zquestionz"


def _said(role: str, content: str = "") -> Json:
    return {"role": role, "content": content or f"Z{role}z"}


_ASKED, _ANSWERED, _USER, _SYSTEM = _said("user", _QUESTION), _said("assistant", ANSWER), _said("user"), _said("system")


class Continuation(NamedTuple):
    reasoning: str
    answer: str
    """If this is empty, it is the reasoning that goes on."""


def continuation(messages: Sequence[Json], markers: Reasoning) -> Continuation | None:
    """What the assistant has said in a last message that the reply is to continue."""
    last = messages[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        return None
    reasoning, answer, start = last.get("reasoning_content", ""), last["content"], markers.start.strip()
    if answer.lstrip().startswith(start) and markers.end.strip() not in answer:
        return Continuation(answer.partition(start)[2], "")
    return Continuation(reasoning, answer) if reasoning or answer else None


def _with_quotes_hidden(message: Json, markers: Reasoning) -> Json:
    """Templates drop what stands before the end of reasoning, even where an answer only quotes that marker."""
    if message["role"] != "assistant":
        return message
    text, start, end = message["content"], markers.start.strip(), markers.end.strip()
    before = text.partition(end)[0]
    is_reasoning = before.lstrip().startswith(start) or not (start in before or before.endswith(tuple(" `'\"(")))
    own = len(before) + 1 if is_reasoning else 0
    return message | {"content": text[:own] + text[own:].replace(end, end[0] + BREAK + end[1:])}


class ChatTemplate:
    """Safe to share between threads."""

    def __init__(
        self,
        sources: Mapping[str, str],
        named_tokens: Mapping[str, str] | None = None,
        tokens: Collection[str] = (),
        stops: Collection[str] = (),
    ) -> None:
        """`sources` holds "default", and perhaps "tool_use". The rest are spellings from the vocabulary."""
        self._sources, self._tokens, self._stops = sources, tokens, stops
        self._named_tokens = {"bos_token": "", "eos_token": ""} if named_tokens is None else named_tokens
        self._verdicts: dict[str, bool] = {}

    @property
    def takes_tools(self) -> bool:
        return self._tools_place is not None

    @cached_property
    def dialect(self) -> Dialect:
        def own(*replies: Json, prompt: bool = False) -> str:
            return self._try([_ASKED, *replies], prompt=prompt).partition(_QUESTION)[2]

        calls = reasoned = ""
        if self.call_style:
            calls = own(self._calling(self.call_style, 1 + self.takes("parallel calls"), IDS))
        for reply in [_ANSWERED, *([self._calling(self.call_style)] if self.call_style else [])]:
            if THOUGHT not in reasoned:
                reasoned = own(self.reasoning_place(reply, THOUGHT))
        samples = Samples(own(prompt=True), own(_ANSWERED, _USER), own(_ANSWERED), reasoned, calls)
        return derive(samples, "".join(self._sources.values()), self._tokens, self._stops)

    def prompt(
        self, messages: list[Json], tools: list[Json], arguments: Json, *, think: bool | None, effort: str | None
    ) -> str:
        """For the assistant's next turn, or for the rest of its last message."""
        markers = self.dialect.reasoning
        begun = continuation(messages, markers)
        think = True if think is None and begun and not begun.answer else think
        variables: Json = {} if think is None else {"enable_thinking": think, "thinking": think}
        if effort:
            variables["reasoning_effort"] = self._nearest_effort(effort)
        variables |= arguments
        messages = [*(_with_quotes_hidden(message, markers) for message in messages[:-1]), messages[-1]]
        if begun and begun.answer:
            text = self._whole([*messages[:-1], messages[-1] | {"content": begun.answer + _CUT}], tools, variables)
            if _CUT in text:
                return text[: text.index(_CUT)]
        if len(messages) > 1 and (begun or messages[-1] == {"role": "assistant", "content": ""}):
            messages = messages[:-1]
        text = self._whole(messages, tools, variables)
        if begun or think is False:
            is_open = ends_with(text, markers.start)
            if begun and not begun.answer:
                return text + markers.start * (not is_open) + begun.reasoning.removeprefix("\n" * text.endswith("\n"))
            text += markers.end * is_open + (begun.answer if begun else "")  # where the template has no switch
        return text

    def _whole(self, messages: list[Json], tools: list[Json], variables: Json) -> str:
        """Trials cannot foresee every failure, such as one over a tool's schema. Then ever less is asked of it."""
        native = self._tools_place if tools else None
        ways = [(False, native), (True, native)] * bool(native) + [(False, None)]
        errors = []
        for abilities, (is_plainer, place) in product(list[Abilities]([self, Plainest()]), ways):
            try:
                return self._fitted(
                    messages, plainer_tools(tools) if is_plainer else tools, variables, abilities, place
                )
            except (TemplateFailedError, TemplateRefusedError) as error:
                errors.append(error)
        raise errors[0]

    def _fitted(
        self, messages: list[Json], tools: list[Json], variables: Json, abilities: Abilities, place: str | None
    ) -> str:
        form = self.dialect.forms[0]
        if tools and not place:
            messages = with_tools_as_text(messages, tools, form)

        def rendered(messages: list[Json]) -> str:
            messages = fitted(messages, abilities, form)
            return self._render(messages, tools if place else [], place, variables | {"add_generation_prompt": True})

        has_place = marks(form.opening) and not self.dialect.answer_start  # or else text is a message of its own
        if (
            has_place
            and any(map(has_preamble, messages))
            and abilities.call_style
            and not self.takes("text with calls")
        ):
            return with_preambles(messages, form.opening, rendered)
        return rendered(messages)

    def _render(self, messages: Sequence[Json], tools: list[Json], place: str | None, variables: Json) -> str:
        given: Json = {"tools": tools or None}
        if place == "functions":
            given = {"functions": json.dumps(tools, ensure_ascii=False)}
        elif place == "system":
            text = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            messages, given = with_system(messages, lambda system: system | {"tools": text}), {"tools": None}
        common = {**self._named_tokens, "documents": None, "datetime": f"{date.today():%b %d %Y}"}
        source = self._sources["tool_use" if tools and "tool_use" in self._sources else "default"]
        return render(source, common | variables | given | {"messages": messages})

    # Trials, each made once and only when a conversation needs it.

    def _try(self, messages: Sequence[Json], *, prompt: bool = True, place: str | None = None, **more: Any) -> str:
        """Empty if the template fails."""
        place = place or self._tools_place
        variables = {"add_generation_prompt": prompt, "enable_thinking": True, "thinking": True} | more
        try:
            return self._render(messages, _TOOLS if place else [], place, variables)
        except (TemplateFailedError, TemplateRefusedError):
            return ""

    @cached_property
    def _tools_place(self) -> str | None:
        places = ("tools", "system", "functions")
        return next((place for place in places if NAMES[0] in self._try([_ASKED], place=place)), None)

    def _nearest_effort(self, effort: str) -> str:
        """Among the usual three and those that the template names, the nearest that it does not refuse."""
        source, asked = "".join(self._sources.values()), EFFORTS.index(effort)
        named = [each for each in EFFORTS if each in EFFORTS[2:5] or f'"{each}"' in source or f"'{each}'" in source]
        for each in sorted(named, key=lambda each: abs(EFFORTS.index(each) - asked - 0.1)):
            if self._verdict(f"effort {each}", lambda: bool(self._try([_ASKED], reasoning_effort=each))):  # noqa: B023
                return each
        return effort

    def _verdict(self, question: str, find: Callable[[], bool]) -> bool:
        if question not in self._verdicts:
            self._verdicts[question] = find()
        return self._verdicts[question]

    @cached_property
    def call_style(self) -> CallStyle | None:
        if not any("tool_calls" in source for source in self._sources.values()):
            return None
        styles = (CallStyle(*choice) for choice in product(ID_RULES, (False, True), ("", None)))
        texts = ((style, self._try([_ASKED, *self._round(style)]).partition(_QUESTION)[2]) for style in styles)
        working = []
        for style, text in texts:
            if NAMES[0] in text and WORD in text:
                if f"{{'{KEYS[0]}'" not in text:  # or else it printed a dict where it expected JSON
                    return style
                working.append(style)
        return working[0] if working else None

    @cached_property
    def reasoning_place(self) -> Callable[[Json, str], Json]:
        replies = [_ANSWERED, *([self._calling(self.call_style)] if self.call_style else [])]
        for place, reply in ((place, reply) for place in REASONING_PLACES for reply in replies):
            text = self._try([_ASKED, place(reply, THOUGHT)], prompt=False)
            if THOUGHT in text and not (f"'{THOUGHT}'" in text or f'"{THOUGHT}"' in text):  # not a list, printed
                return place
        return REASONING_PLACES[0]

    def takes(self, what: str) -> bool:
        return self._verdict(what, lambda: all(map(self._shows, self._conversations(what))))

    def _conversations(self, what: str) -> list[list[Json]]:
        """Those that a template must show whole if it takes `what`."""
        style, answer = self.call_style, _said("assistant")
        call, result = self._round(style) if style else (_ANSWERED, _said("tool"))
        if what not in ("results", "parallel calls") and not self.takes("results"):
            result = _said("user", "Zresultz")
        if what == "parallel calls":
            return [[_ASKED, *self._round(style, 2)]] if style else []
        if what == "text with calls":
            worded = self.reasoning_place(call | {"content": ANSWER}, THOUGHT)
            return [[_ASKED, worded, result, answer, _USER]]
        return {
            "results": [[_ASKED, call, result]],
            "late system": [
                [_SYSTEM, _said("system", "Zsecondz"), _ASKED, _ANSWERED, _said("system", "Zlatez"), _USER]
            ],
            "any order": [
                [_ANSWERED, _ASKED, _USER, answer, _said("assistant", "Zagainz"), _said("user", "Zlastz")],
                [_ASKED, call, result, _USER],
                [_ASKED, {"role": "assistant", "content": ""}, _USER],
            ],
            "system, user last": [[_SYSTEM, _ASKED]],
            "system, assistant last": [[_SYSTEM, _ASKED, _ANSWERED]],
            "system, tool last": [[_SYSTEM, _ASKED, call, result]],
            "system, system last": [],
            "system alone": [[_SYSTEM]],
            "system last": [[_ASKED, _ANSWERED, _SYSTEM]],
            "call first": [[call, result, _USER]],
        }[what]

    def _shows(self, messages: list[Json]) -> bool:
        text = self._try(messages)
        contents = (message["content"] for message in messages if isinstance(message["content"], str))
        calls = sum(len(message.get("tool_calls", ())) for message in messages)
        if messages[-1]["role"] == "system" and not ends_with(text, self._try([_ASKED]).partition(_QUESTION)[2][-8:]):
            return False  # the assistant's turn was not opened
        if calls and text.find(ANSWER) > text.find(WORD):  # it writes a message's text after its calls
            return False
        return bool(text) and all(content in text for content in contents) and text.count(WORD) >= calls

    @staticmethod
    def _calling(
        style: CallStyle, count: int = 1, ids: Sequence[str] = ("call_zlongerthannine", "call_zother")
    ) -> Json:
        calls = [
            {
                "id": style.make_id(ids[number], NAMES[number], number),
                "type": "function",
                "function": {"name": NAMES[number], "arguments": json.dumps(arguments) if style.as_text else arguments},
            }
            for number, arguments in enumerate(ARGUMENTS[:count])
        ]
        return {"role": "assistant", "content": style.empty_content, "tool_calls": calls}

    def _round(self, style: CallStyle, count: int = 1) -> list[Json]:
        calling = self._calling(style, count)
        calls = enumerate(calling["tool_calls"])
        return [calling, *(_said("tool", f"Zresult{place}z") | {"tool_call_id": call["id"]} for place, call in calls)]
