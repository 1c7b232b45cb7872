"""The one form of messages and tools under every interface: OpenAI's shape, checked, with its variants settled."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mlx_run.errors import InputError

Message = Mapping[str, Any]
Tool = Mapping[str, Any]

MAX_DEPTH = 100
UNSEEN = "[This result held something other than text, such as an image. The model cannot see it.]"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_SETTLED = {"tool_calls", *REASONING_FIELDS}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def text_of(parts: Iterable[str]) -> str:
    """How the text parts of one message join."""
    return "\n".join(parts)


def checked_messages(messages: object) -> list[dict[str, Any]]:
    """In the result `content` is a string, reasoning is `reasoning_content`, and a call's `arguments` are a mapping."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            'messages must be a list with at least one message, such as {"role": "user", "content": "Hi"}.'
        )
    return [_message(message, f"messages[{place}]") for place, message in enumerate(messages)]


def checked_tools(tools: object) -> list[dict[str, Any]]:
    return [_with_function(tool, f"tools[{place}]") for place, tool in enumerate(_listed(tools or (), "tools"))]


def map_strings(change: Callable[[str], str], value: object, depth: int = 0) -> Any:
    """A copy of the JSON `value` with every string changed, keys too."""
    if isinstance(value, str):
        return change(value)
    if value is None or isinstance(value, int | float):
        return value
    if depth > MAX_DEPTH:
        raise InputError(f"Messages and tools may be nested {MAX_DEPTH} deep at most. Flatten them.")
    if isinstance(value, Mapping):
        return {change(str(key)): map_strings(change, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(change, item, depth + 1) for item in value]
    raise InputError(f"Messages and tools may hold only JSON values, not {type(value).__name__}.")


def _listed(value: object, where: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{where} must be a list, not {type(value).__name__}.")
    return value


def _message(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be an object with a role and content, not {type(message).__name__}.")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {role!r:.40}. Use system, user, assistant or tool.")
    if message.get("content") is None and role != "assistant":
        raise InputError(f"{where} has no content. Give it a string.")
    checked = {key: value for key, value in message.items() if value is not None and key not in _SETTLED}
    checked |= {"role": _ROLES[role], "content": _content(message.get("content"), role, where)}
    if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
        if not isinstance(reasoning, str):
            raise InputError(f"{where}.reasoning_content must be a string.")
        checked["reasoning_content"] = reasoning
    if calls := message.get("tool_calls"):
        where += ".tool_calls"
        checked["tool_calls"] = [_call(call, f"{where}[{place}]") for place, call in enumerate(_listed(calls, where))]
    return checked


def _content(content: object, role: str, where: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list | tuple):
        other = UNSEEN if role == "tool" else None  # nobody chose to send it, and the conversation must go on
        texts = [part.get("text", other) if isinstance(part, Mapping) else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return text_of(map(str, texts))
    raise InputError(f"{where}.content must be a string or a list of text parts: mlx-run reads only text.")


def _with_function(item: object, where: str) -> dict[str, Any]:
    match item:
        case {"function": {"name": str(name)}} if name and isinstance(item, Mapping):
            return dict(item)
    raise InputError(f'{where} must have the form {{"type": "function", "function": {{"name": ...}}}}.')


def _call(call: object, where: str) -> dict[str, Any]:
    checked = _with_function(call, where)
    arguments = checked["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            value = json.loads(arguments)
        except (ValueError, RecursionError):
            value = None
        arguments = value if isinstance(value, dict) else {"unparsed": arguments}  # a call that was cut short
    if not isinstance(arguments, Mapping):
        raise InputError(f"{where}.function.arguments must be an object or a string.")
    return checked | {"function": {**checked["function"], "arguments": arguments}}
