"""A conversation as the page shows it."""

from collections.abc import Mapping
from typing import Any

from mlx_run import errors
from mlx_run.app.chat.conversation import Conversation, Message
from mlx_run.app.server.page.markdown import render
from mlx_run.app.server.page.replies import LiveReply, figures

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


def conversation_view(
    conversation: Conversation, reply: LiveReply | None, start: int, contexts: Mapping[str, int]
) -> dict[str, Any]:
    """Its messages from `start` on. While a reply is unsaved, they are those that it follows."""
    unsaved = reply and (not reply.error or reply.turn.edited)
    messages = reply.turn.messages if reply and unsaved else conversation.messages
    last = next((message for message in reversed(messages) if message.stats), None)
    return {
        "id": conversation.id,
        "model": reply.turn.model if reply else last.model if last else conversation.model,
        "settings": {"system": conversation.system, "temperature": conversation.options.get("temperature")},
        "start": start,
        "messages": [_message_view(message) for message in messages[start:]],
        "figures": last and last.stats and figures(last.stats, contexts.get(last.model)),
        "reply": reply and _reply_view(reply),
    }


def _message_view(message: Message) -> dict[str, Any]:
    view = {name: getattr(message, name) for name in ("id", "role", "content", "model", "finish_reason", "notices")}
    if message.role == "user":
        return view
    return view | {"html": render(message.content), "reasoning_html": render(message.reasoning)}


def _reply_view(reply: LiveReply) -> dict[str, Any]:
    turn, error = reply.turn, reply.error
    if error is None:
        return {}
    message = str(error)
    if isinstance(error, errors.ModelNotFoundError):  # The server's own words are for API clients.
        message = f"{turn.model} is no longer on this computer. Choose another model."
    about = next((name for name, kinds in _ABOUT.items() if isinstance(error, kinds)), None)
    again = {"replace": turn.replaced and turn.replaced.id, "text": turn.edited and turn.edited.content}
    return {"error": {"message": message, "about": about}, "request": again}
