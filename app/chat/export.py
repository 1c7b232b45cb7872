"""Conversations as documents."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from mlx_run.app.chat.conversation import Conversation


def as_json(conversations: Iterable[Conversation]) -> str:
    """Everything that is stored. Only ASCII is written, so it is safe to print."""
    return json.dumps([asdict(conversation) for conversation in conversations], indent=2) + "\n"


def as_markdown(conversations: Iterable[Conversation]) -> str:
    parts = []
    for conversation in conversations:
        parts.append(f"# {conversation.title}")
        if conversation.system:
            parts += ["## System", conversation.system]
        for message in conversation.messages:
            parts.append("## You" if message.role == "user" else f"## {message.model or 'Assistant'}")
            if message.reasoning:
                parts.append("\n".join(f"> {line}".rstrip() for line in message.reasoning.strip().splitlines()))
            parts.append(message.content)
    return "\n\n".join(parts) + "\n"
