"""What the store holds: a tree of messages, of which one path is shown. Times are seconds since the epoch."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from mlx_run.app.exchange.reply import FinishReason, Stats

UNSAVED = 0
"""The id of a conversation that is not in the store. Such a message has a negative one."""
ROOT = 0
"""The parent of a first message."""
TITLE_LENGTH = 60

_ENDINGS = {"cancelled": "Stopped", "length": "Cut off at the length limit", "interrupted": "Cut off"}


@dataclass(frozen=True)
class Attachment:
    """A text file, which as a string goes before the user's words in the prompt."""

    name: str
    text: str

    def __str__(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.text))])
        return "\n".join([f"{self.name}:", fence, self.text.removesuffix("\n"), fence])


@dataclass(frozen=True)
class Message:
    role: Literal["user", "assistant"]
    content: str
    reasoning: str = ""
    model: str = ""
    finish_reason: FinishReason | Literal["interrupted"] | None = None
    """A reply is "interrupted" until its end is saved, so one that is killed says so."""
    stats: Stats | None = None
    notices: tuple[str, ...] = ()
    attachments: tuple[Attachment, ...] = ()
    id: int = UNSAVED
    parent: int = ROOT
    created: float = 0.0
    writer: int | None = None
    """The process that was still writing this reply when it was saved."""

    @property
    def full_text(self) -> str:
        """With the attached files, as the model reads it."""
        return "\n\n".join(filter(None, [*map(str, self.attachments), self.content]))

    @property
    def is_growing(self) -> bool:
        if self.writer is None:
            return False
        import psutil

        try:
            process = psutil.Process(self.writer)
            # A later process may have been given the same id. Linux knows the start only to a second.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= self.created + 1
        except psutil.Error:
            return False

    @property
    def ending(self) -> str:
        """What to tell the reader of a reply that is not whole. Format 1 gave a failed one no finish reason."""
        if self.is_growing:
            return "Being written in another window"
        return _ENDINGS.get(self.finish_reason or ("interrupted" if self.stats else ""), "")


@dataclass(frozen=True)
class Conversation:
    """A conversation as it was when read. Messages with the same parent are versions of each other."""

    model: str = ""
    """What `mlx_run.load` takes."""
    system: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments of `Model.chat`."""
    title: str = ""
    renamed: bool = False
    """Until then the title follows the first message."""
    tree: Mapping[int, Message] = field(default_factory=dict)
    """Every message by its id, oldest first."""
    tip: int = ROOT
    """The last message that is shown."""
    id: int = UNSAVED
    revision: int = 0
    """Grows with every change."""
    created: float = 0.0
    updated: float = 0.0

    @cached_property
    def messages(self) -> tuple[Message, ...]:
        """Those that are shown."""
        return self.path_to(self.tip)

    @cached_property
    def _children(self) -> dict[int, list[Message]]:
        children = defaultdict(list)
        for message in self.tree.values():
            children[message.parent].append(message)
        return children

    def children(self, parent: int) -> list[Message]:
        return self._children.get(parent, [])

    def version(self, message: Message) -> tuple[int, int]:
        """Which version it is, from 1, and of how many."""
        ids = [each.id for each in self.children(message.parent)]
        return ids.index(message.id) + 1, len(ids)

    def path_to(self, message_id: int) -> tuple[Message, ...]:
        path = []
        while message_id != ROOT:
            path.append(self.tree[message_id])
            message_id = path[-1].parent
        return tuple(reversed(path))

    def latest_under(self, message_id: int) -> int:
        """The newest message that follows from this one, or itself."""
        under = {message_id}
        for message in self.tree.values():
            if message.parent in under:
                under.add(message_id := message.id)
        return message_id


@dataclass(frozen=True)
class Listing:
    """One row of a list of conversations."""

    id: int
    title: str
    model: str
    updated: float
    message_count: int
    """In all versions."""
    excerpt: str = ""
    """In a search, the text around a match."""
    match: int | None = None
    """The message that the excerpt is from."""


def title_for(question: Message) -> str:
    text = question.content.strip() or ", ".join(file.name for file in question.attachments)
    line = " ".join(text.partition("\n")[0].split()) or "New conversation"
    return line if len(line) <= TITLE_LENGTH else line[: TITLE_LENGTH - 1].rstrip() + "…"


def with_options(options: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """None takes an option away."""
    return {name: value for name, value in {**options, **changes}.items() if value is not None}
