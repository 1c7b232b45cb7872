"""Puts an assistant's text before its calls, where the template would drop it or write it after their results."""

import re
from collections.abc import Callable

from mlx_run.app.text.control import BREAK
from mlx_run.app.text.dialects.dialect import marks
from mlx_run.app.text.prompts.history import Json
from mlx_run.app.text.prompts.template import TemplateFailedError

_STEM = f"{BREAK[::-1]}n"
_LABEL = re.compile(rf"{_STEM}(\d+)n")


def has_preamble(message: Json) -> bool:
    return message["role"] == "assistant" and "tool_calls" in message and bool(message["content"])


def with_preambles(messages: list[Json], opening: str, render: Callable[[list[Json]], str]) -> str:
    """The template gets no such text, but a label in the first call's name, which shows where the text belongs."""
    texts = {place: message["content"] for place, message in enumerate(messages) if has_preamble(message)}
    labelled = [_labelled(message, place) if place in texts else message for place, message in enumerate(messages)]
    *parts, rest = _LABEL.split(render(labelled))
    written = []
    for before, place in zip(parts[::2], map(int, parts[1::2]), strict=True):
        if place in texts and (start := before.rfind(marks(opening)[0])) >= 0:  # a result may repeat the name
            before = before[:start] + texts.pop(place) + "\n" * ("\n" in opening) + before[start:]
        written.append(before)
    if texts:
        raise TemplateFailedError("The model's chat template leaves out some calls. Use another copy of the model.")
    return "".join(written) + rest


def _labelled(message: Json, place: int) -> Json:
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{_STEM}{place}n{first['function']['name']}"}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
