"""What the store holds. Times are seconds since the epoch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import FinishReason, Reply, Stats

UNSAVED = 0
"""The id of a conversation or message that is not in the store."""
TITLE_LENGTH = 60


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    content: str
    reasoning: str = ""
    model: str = ""
    finish_reason: FinishReason | None = None
    stats: Stats | None = None
    notices: tuple[str, ...] = ()
    id: int = UNSAVED
    created: float = 0.0

    @classmethod
    def from_reply(cls, reply: Reply, model: str) -> Self:
        return cls("assistant", reply.text, reply.reasoning, model, reply.finish_reason, reply.stats, (*reply.notices,))


@dataclass(frozen=True)
class Conversation:
    """A conversation as it was when read. A new one is saved with its first message."""

    model: str = ""
    """What `mlx_run.load` takes."""
    system: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of `Model.chat`."""
    title: str = ""
    messages: tuple[Message, ...] = ()
    id: int = UNSAVED
    created: float = 0.0
    updated: float = 0.0


@dataclass(frozen=True)
class Listing:
    """One row of a list of conversations."""

    id: int
    title: str
    model: str
    updated: float
    message_count: int
    excerpt: str = ""
    """In a search, the text around a match."""


@dataclass(frozen=True)
class Attachment:
    """A text file, which as a string goes before the user's words in a message."""

    name: str
    text: str

    def __str__(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        return "\n".join([f"{self.name}:", fence, self.text.removesuffix("\n"), fence])


def chat_messages(system: str, messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The argument of `Model.chat`. Earlier questions that got no reply are left out: many templates refuse them."""
    turns: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for message in messages:
        if turns and turns[-1]["role"] == message.role == "user":
            turns.pop()
        reasoning = {"reasoning_content": message.reasoning} if message.reasoning else {}
        turns.append({"role": message.role, "content": message.content, **reasoning})
    return turns


def retry_options(options: dict[str, Any], defaults: Options) -> dict[str, Any]:
    """A model that is greedy by its own settings would only repeat itself. A temperature that the user set stands."""
    return {"temperature": Options.temperature} | options if defaults.temperature <= 0 else options


def title_for(question: str) -> str:
    line = " ".join(question.strip().partition("\n")[0].split()) or "New conversation"
    return line if len(line) <= TITLE_LENGTH else line[: TITLE_LENGTH - 1].rstrip() + "…"
