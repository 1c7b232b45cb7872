"""Filling and reading the store of conversations."""

import time

from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import Conversation, Message
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.store import History


def add_turns(conversation, *messages):
    """Strings are questions and replies in turn. Returns the conversation as saved."""
    chat = Chat(conversation)
    for place, message in enumerate(messages):
        fields = vars(message if isinstance(message, Message) else Message(("user", "assistant")[place % 2], message))
        chat.put(Message(**fields | {"parent": chat.conversation.tip, "created": time.time()}))
    assert not chat.problem
    return chat.conversation


def save(*messages, **fields):
    return add_turns(Conversation(**fields), *messages)


def shown(conversation_id=1):
    return [message.content for message in History().get(conversation_id).messages]


def every_version(conversation_id=1):
    return [message.content for message in History().get(conversation_id).tree.values()]


def stored_bytes():
    return b"".join(path.read_bytes() for path in History().path.parent.iterdir())


def fill_the_disk(patch):
    def refuse(*_):
        raise HistoryError("The disk is full.")

    patch.setattr(History, "save", refuse)
