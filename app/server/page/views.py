"""A conversation as the page shows it."""

from dataclasses import asdict
from functools import lru_cache
from typing import Any

from mlx_run import errors
from mlx_run.app.chat.chat import Chat, unsaved_ids
from mlx_run.app.chat.conversation import ROOT, Conversation, Message
from mlx_run.app.chat.defaults import own_name
from mlx_run.app.server.page.markdown import render
from mlx_run.app.server.page.replies import LiveReply, figures

LAST_MESSAGES = 40
"""So many are sent at first, and earlier ones as the user scrolls to them."""

# Decides which ways on the page offers.
_ABOUT = {
    "context": (errors.ContextOverflowError,),
    "model": (
        errors.ModelNotFoundError,
        errors.ModelFileError,
        errors.UnsupportedError,
        errors.MemoryLimitError,
        errors.NumericalError,
    ),
}


def settings_view(conversation: Conversation) -> dict[str, Any]:
    return {"system": conversation.system, "temperature": conversation.options.get("temperature")}


class OpenChat:
    """A chat and its latest reply, for all the pages that show it. Each of them has a tip of its own."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self.reply: LiveReply | None = None
        self.asked_with: str | None = None
        """The key of the request that the reply answers."""
        self.unsaved_id = next(unsaved_ids)
        """Its address while the store cannot take it."""
        self._render = lru_cache(maxsize=10_000)(render)

    @property
    def is_busy(self) -> bool:
        return bool(self.reply and not self.reply.task.done())

    def view(self, tip: int | None, start: int | None) -> dict[str, Any]:
        """The path to `tip` and the turns added to it, from its message `start` on. A running reply is left out."""
        chat, reply, is_busy = self.chat, self.reply, self.is_busy
        if reply and is_busy:
            chat.look_at(reply.turn.question.id)
        else:
            chat.look_at(ROOT if tip is None else tip)
            chat.follow()
        conversation = chat.conversation
        messages = conversation.messages
        start = min(len(messages) if start is None else start, max(len(messages) - LAST_MESSAGES, 0))
        last = next((message for message in reversed(messages) if message.stats), None)
        context = reply.job.context_length if reply and reply.job and last and last.model == reply.model else None
        return {
            "id": conversation.id or self.unsaved_id,
            "tip": conversation.tip,
            "model": own_name(conversation, reply.model if reply else ""),
            "settings": settings_view(conversation),
            "start": start,
            "messages": [self._message(message) for message in messages[start:]],
            "goes_on": bool(conversation.children(conversation.tip)),
            "figures": last and last.stats and figures(last.stats, context),
            "busy": is_busy,
            "failure": _failure(reply) if reply and chat.find(reply.turn.tip) == conversation.tip else None,
            "unsaved": chat.problem and str(chat.problem),
        }

    def _message(self, message: Message) -> dict[str, Any]:
        view = {name: getattr(message, name) for name in ("id", "role", "content")}
        if len(versions := self.chat.conversation.children(message.parent)) > 1:
            view["versions"] = [each.id for each in versions]
        if message.role == "user":
            return view | {"files": list(map(asdict, message.attachments))}
        view |= {name: getattr(message, name) for name in ("model", "ending", "notices", "is_growing")}
        return view | {"html": self._render(message.content), "reasoning_html": self._render(message.reasoning)}


def _failure(reply: LiveReply) -> dict[str, Any] | None:
    if (error := reply.error) is None or not reply.task.done():
        return None
    message = str(error)
    if isinstance(error, errors.ModelNotFoundError):  # The server's own words are for API clients.
        message = f"{reply.model} is no longer on this computer. Choose another model."
    about = next((name for name, kinds in _ABOUT.items() if isinstance(error, kinds)), None)
    return {"message": message, "about": about, "question": reply.turn.question.id}
