"""Makes any conversation that the APIs allow fit a template, so that all of it reaches the prompt."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

from mlx_run.app.text.dialects.dialect import GAP, Body, CallForm
from mlx_run.app.text.dialects.known import HERMES

Json = dict[str, Any]

_FILLER = "..."
_TOOLS_AS_TEXT = """You may call these tools:
{tools}

To call one, write this, and wait for its result:
{example}"""


class CallStyle(NamedTuple):
    """How a template wants to be given calls."""

    make_id: Callable[[str, str, int], str]
    """From the caller's id, the tool's name and the call's number."""
    as_text: bool
    empty_content: str | None


ID_RULES: tuple[Callable[[str, str, int], str], ...] = (
    lambda given, name, number: given,
    lambda given, name, number: given if len(given) == 9 else hashlib.sha256(given.encode()).hexdigest()[:9],
    lambda given, name, number: f"functions.{name}:{number}",  # Kimi's id is all that names the tool
)


def _field(name: str) -> Callable[[Json, str], Json]:
    return lambda message, reasoning: message | {name: reasoning}


def _in_blocks(message: Json, reasoning: str) -> Json:
    text = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *text]}


REASONING_PLACES: tuple[Callable[[Json, str], Json], ...] = (
    *map(_field, ("reasoning_content", "thinking", "reasoning", "tool_plan")),
    _in_blocks,
)


class Abilities(Protocol):
    """What a template takes. Each is asked only of a conversation that needs it."""

    @property
    def call_style(self) -> CallStyle | None: ...
    @property
    def reasoning_place(self) -> Callable[[Json, str], Json]: ...

    def takes(self, what: str) -> bool:
        """Such as "results" or "parallel calls": ChatTemplate has a trial for each."""


class Plainest:
    """Asks of a template only that the user and the assistant take turns."""

    call_style = None
    reasoning_place = staticmethod(REASONING_PLACES[0])

    def takes(self, what: str) -> bool:
        return False


def fitted(messages: Sequence[Json], abilities: Abilities, form: CallForm) -> list[Json]:
    """`form` is the way to write calls where the template does not."""
    messages = _with_systems_placed(list(_with_calls_placed(messages, abilities, form)), abilities)
    first = next(place for place, message in enumerate([*messages, {}]) if message.get("role") != "system")
    if messages[first:] and messages[first]["role"] == "assistant" and not abilities.takes("call first"):
        messages.insert(first, {"role": "user", "content": _FILLER})
    turns = [message["role"] for message in messages if _is_turn(message)]
    takes_turns = all(role == ("assistant" if place % 2 else "user") for place, role in enumerate(turns))
    is_full = all(message["content"] for message in messages if _is_turn(message))
    if not ((takes_turns and is_full) or abilities.takes("any order")):
        messages = _alternating(messages)
    return [_with_reasoning_placed(message, abilities) for message in messages]


def with_system(messages: Sequence[Json], change: Callable[[Json], Json]) -> list[Json]:
    has_system = messages[0]["role"] == "system"
    return [change(messages[0] if has_system else {"role": "system", "content": ""}), *messages[has_system:]]


def plainer_tools(tools: Sequence[Json]) -> list[Json]:
    """With what templates take for granted: every description is there, and a default can be joined to text."""

    def plainer(schema: object) -> Json:
        schema = {"description": "", **schema} if isinstance(schema, dict) else {"description": ""}
        return schema | ({} if isinstance(schema.get("default", ""), str) else {"default": _json(schema["default"])})

    result = []
    for tool in tools:
        parameters = tool["function"].get("parameters")
        parameters = {"type": "object", "required": []} | (parameters if isinstance(parameters, dict) else {})
        properties = parameters.get("properties")
        parameters["properties"] = (
            {key: plainer(each) for key, each in properties.items()} if isinstance(properties, dict) else {}
        )
        result.append(tool | {"function": plainer(tool["function"]) | {"parameters": parameters}})
    return result


def with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json], form: CallForm) -> list[Json]:
    text = _TOOLS_AS_TEXT.format(
        tools="\n".join(_json(tool["function"]) for tool in tools),
        example=written_calls([{"name": "tool_name", "arguments": {"parameter": "value"}}], form),
    )
    return with_system(messages, lambda system: system | {"content": _paragraphs(system["content"], text)})


def as_text(message: Json) -> str:
    """For a model that has no template."""
    content: str = (_calls_as_text(message, HERMES) if "tool_calls" in message else message)["content"]
    return content


def written_calls(functions: Sequence[Json], form: CallForm) -> str:
    if form.body is Body.KEYWORDS:
        keywords = (", ".join(f"{key}={value!r}" for key, value in f["arguments"].items()) for f in functions)
        calls = [f"{function['name']}({text})" for function, text in zip(functions, keywords, strict=True)]
    else:
        form = form if form.body is not Body.TAGS and not form.quote else HERMES
        before, middle, after = (
            vars(form.envelope).values() if form.body is Body.ENVELOPE else ("", form.after_name, "")
        )
        calls = [f"{before}{function['name']}{middle}{_json(function['arguments'])}{after}" for function in functions]
    text = form.opening + (form.between or f"{form.closing}\n{form.opening}").join(calls) + form.closing
    return text.replace(GAP, "0")


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _is_turn(message: Json) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _with_calls_placed(messages: Sequence[Json], abilities: Abilities, form: CallForm) -> Iterator[Json]:
    place = count = 0
    while place < len(messages):
        message, results = messages[place], []
        place += 1
        if message["role"] == "tool":  # no call stands before it
            yield _result_as_text(message)
        elif message["role"] == "assistant" and "tool_calls" in message:
            while place < len(messages) and messages[place]["role"] == "tool":
                results.append(messages[place])
                place += 1
            yield from _round(message, results, count, abilities, form)
            count += len(message["tool_calls"])
        elif "tool_calls" in message:
            yield _calls_as_text(message, form)
        else:
            yield message


def _calls_as_text(message: Json, form: CallForm) -> Json:
    calls = written_calls([call["function"] for call in message["tool_calls"]], form)
    return _without(message, "tool_calls") | {"content": _paragraphs(message["content"], calls)}


def _result_as_text(result: Json) -> Json:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}


def _round(message: Json, results: list[Json], count: int, abilities: Abilities, form: CallForm) -> Iterator[Json]:
    """A message with calls, of which `count` went before, and their results."""
    if not (style := abilities.call_style):
        yield _calls_as_text(message, form)
        yield from results if not results or abilities.takes("results") else map(_result_as_text, results)
        return
    if message["content"] and not abilities.takes("text with calls"):
        yield {"role": "assistant", "content": message["content"]}
        message = message | {"content": ""}
    message = message | {"content": message["content"] or style.empty_content}

    given = [call.get("id") for call in message["tool_calls"]]
    calls, answers = [], list[list[Json]]()
    for number, call in enumerate(message["tool_calls"], count):
        function = call["function"] | ({"arguments": _json(call["function"]["arguments"])} if style.as_text else {})
        call_id = style.make_id(str(call.get("id") or f"call_{number}"), function["name"], number)
        calls.append({**call, "type": "function", "function": function, "id": call_id})
        answers.append([])
    for place, result in enumerate(results):  # most templates show no ids, so order is all that pairs them
        own = result.get("tool_call_id")
        place = given.index(own) if own and given.count(own) == 1 else min(place, len(calls) - 1)
        result = result | {"tool_call_id": calls[place]["id"]}
        answers[place].append(result if abilities.takes("results") else _result_as_text(result))

    if len(calls) == 1 or abilities.takes("parallel calls"):
        yield message | {"tool_calls": calls}
        yield from (result for each in answers for result in each)
        return
    for call, each in zip(calls, answers, strict=True):
        yield message | {"tool_calls": [call]}
        yield from each
        message = {"role": "assistant", "content": style.empty_content}


def _with_systems_placed(messages: list[Json], abilities: Abilities) -> list[Json]:
    if messages[-1]["role"] == "system":
        is_alone = all(message["role"] == "system" for message in messages)
        if not abilities.takes("system alone" if is_alone else "system last"):
            messages = [*messages[:-1], messages[-1] | {"role": "user"}]
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    if (leading[1:] or any(message["role"] == "system" for message in rest)) and not abilities.takes("late system"):
        leading = leading and [leading[0] | {"content": _paragraphs(*(message["content"] for message in leading))}]
        # It stays where it is: moved to the front, it would change the start of a prompt that has been read.
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if leading and rest and not abilities.takes(f"system, {rest[-1]['role']} last"):
        has_user = rest[0]["role"] == "user"
        text = _paragraphs(*(message["content"] for message in leading + rest[:has_user]))
        return [{"role": "user", "content": text}, *rest[has_user:]]
    return leading + rest


def _alternating(messages: list[Json]) -> list[Json]:
    """Calls and their results take no turn."""
    result: list[Json] = []
    last = "assistant"
    for message in messages:
        if not _is_turn(message):
            result.append(message)
        elif result and _is_turn(result[-1]) and result[-1]["role"] == message["role"]:
            result[-1] = message | {"content": _paragraphs(result[-1]["content"], message["content"])}
        else:
            if message["role"] == last:
                result.append({"role": "user" if last == "assistant" else "assistant", "content": _FILLER})
            last = message["role"]
            result.append(message if message["content"] or last == "user" else message | {"content": _FILLER})
    return result


def _with_reasoning_placed(message: Json, abilities: Abilities) -> Json:
    if "reasoning_content" not in message:
        return message
    return abilities.reasoning_place(_without(message, "reasoning_content"), message["reasoning_content"])
