"""Where later prompts will depart from a chat's prompt, as its template shows."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from mlx_run.app.engine.prefixes import SHORTEST_COPY, Fork, shared_length
from mlx_run.app.exchange.messages import Message
from mlx_run.errors import Error

Encode = Callable[[Sequence[Message]], list[int]]

_QUESTION = {"role": "user", "content": "\N{SNOWMAN}"}
_ANSWER = {"role": "assistant", "content": "\N{COMET}"}


def chat_forks(encode: Encode, messages: Sequence[Message], prompt: Sequence[int]) -> dict[int, Fork]:
    """After the system prompt and tools, for a new conversation; and before the reply, which is rewritten later."""
    opening = next((place for place, each in enumerate(messages) if each["role"] not in ("system", "developer")), 0)
    forks = {}
    with suppress(Error):  # a template may refuse these made-up chats
        asked = np.array(encode([*messages[:opening], _QUESTION]))
        if (common := shared_length(asked, np.array(prompt))) >= SHORTEST_COPY:
            forks[common] = Fork.SYSTEM_PROMPT
        answered = np.array(encode([*messages[:opening], _QUESTION, _ANSWER, _QUESTION]))
        position = len(prompt) - max(len(asked) - shared_length(asked, answered), 1)
        forks.setdefault(position, Fork.USER_TURN if messages[-1]["role"] == "user" else Fork.TOOL_TURN)
    return forks
