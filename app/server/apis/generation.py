"""The one request that every API is translated into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from mlx_run.app.api.model import Model
from mlx_run.app.engine.stream import Stream
from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.messages import checked_messages
from mlx_run.app.server.work.ticket import Work
from mlx_run.errors import ContextOverflowError

# Claude Code opens its system prompt with a checksum, after which no two prompts would share a cached prefix.
BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Task(Protocol):
    def open(self, model: Model, **options: Any) -> Stream: ...


@dataclass(frozen=True)
class Completion:
    prompt: str | list[int]

    def open(self, model: Model, **options: Any) -> Stream:
        return model.stream(self.prompt, **options)


@dataclass
class Infill:
    prefix: str
    suffix: str
    snippets: Sequence[str] = ()
    """From other files, the oldest first. An editor knows nothing of the context, so those that do not fit go."""
    truncated: bool = False

    def open(self, model: Model, **options: Any) -> Stream:
        while True:
            try:
                before = "".join(f"{text}\n\n" for text in self.snippets)
                return model.stream_infill(before + self.prefix, self.suffix, **options)
            except ContextOverflowError:
                if not self.snippets:
                    raise
                self.snippets, self.truncated = self.snippets[(len(self.snippets) + 1) // 2 :], True


class Chat:
    def __init__(self, messages: object, *, drop_old_turns: bool = False, **keywords: Any) -> None:
        """`keywords` are the fields of `ChatOptions`. A mistake should not wait in the queue, or load a model."""
        ChatOptions(**keywords)
        self.messages, self.keywords, self._drop_old_turns = checked_messages(messages), keywords, drop_old_turns
        if (first := self.messages[0])["role"] == "system":
            first["content"], stripped = BILLING_HEADER.subn("", first["content"])
            if stripped and not first["content"] and self.messages[1:]:
                del self.messages[0]

    def open(self, model: Model, **options: Any) -> Stream:
        return model.stream_chat(self.messages, drop_old_turns=self._drop_old_turns, **self.keywords, **options)


@dataclass(frozen=True)
class Generation:
    model: str | None
    tasks: Sequence[Task]
    options: Mapping[str, Any]
    stream: bool = False
    choices: int = 1
    """Replies to each task."""

    def works(self, defaults: Mapping[str, Any]) -> list[Work]:
        options = {**defaults, **self.options}
        seeds = [None if options.get("seed") is None else options["seed"] + n for n in range(self.choices)]
        return [partial(task.open, **dict[str, Any](options, seed=seed)) for task in self.tasks for seed in seeds]
