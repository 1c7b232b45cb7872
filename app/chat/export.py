"""Conversations as documents."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import reduce
from typing import Any

from mlx_run.app.chat.conversation import Conversation, Message
from mlx_run.app.markdown.blocks import Line

_FIELDS = ("model", "system", "options", "title", "id", "created", "updated")


def as_json(conversations: Iterable[Conversation]) -> str:
    """`messages` is the shown path, and `other_messages` the rest. Only ASCII is written, so it is safe to print."""
    return json.dumps(list(map(_document, conversations)), indent=2) + "\n"


def _document(conversation: Conversation) -> dict[str, Any]:
    shown = {message.id for message in conversation.messages}
    return {name: getattr(conversation, name) for name in _FIELDS} | {
        "messages": list(map(_entry, conversation.messages)),
        "other_messages": [_entry(message) for message in conversation.tree.values() if message.id not in shown],
    }


def _entry(message: Message) -> dict[str, Any]:
    fields = asdict(message) | {
        "content": message.full_text,
        "typed": message.content,
        "parent": message.parent or None,
    }
    del fields["writer"]
    return fields


def as_markdown(conversations: Iterable[Conversation]) -> str:
    """The shown path of each."""
    parts = []
    for conversation in conversations:
        parts.append(f"# {conversation.title}")
        if conversation.system:
            parts += ["## System", conversation.system]
        for message in conversation.messages:
            parts.append("## You" if message.role == "user" else f"## {message.model or 'Assistant'}")
            if message.reasoning:
                parts.append("\n".join(f"> {line}".rstrip() for line in message.reasoning.strip().splitlines()))
            parts.append(_closed(message.full_text))
            if ending := message.ending:
                parts.append(f"*{ending}.*")
    return "\n\n".join(parts) + "\n"


def _closed(text: str) -> str:
    """Code that was cut off would take in the messages after it."""
    last = reduce(Line.next, text.split("\n"), Line())
    return f"{text}\n{last.fence}" if last.fence and not (last.quote_depth or last.in_list) else text
