"""The chat from its greeting to its last line."""

from mlx_run.app.chat.conversation import UNSAVED
from mlx_run.app.system.plaintext import argument_text
from mlx_run.app.terminal.chat import Chat
from mlx_run.app.terminal.commands import CommandCompleter, is_command, obey
from mlx_run.app.terminal.keyboard import Keyboard
from mlx_run.app.terminal.transcript import print_messages
from mlx_run.errors import Error

_RECALLED, _LONGEST_RECALLED = 1000, 2000
_RECAP_MESSAGES, _RECAP_QUESTION_LINES = 4, 6


def converse(chat: Chat) -> None:
    # Recalled from the conversations, not from a file of its own, so that deleting one leaves no copy behind.
    earlier = [text for text in chat.history.recent_questions(_RECALLED) if len(text) <= _LONGEST_RECALLED]
    keyboard = Keyboard(CommandCompleter(), earlier[::-1])
    with keyboard.held():
        _greet(chat)
        draft: str | None = ""
        while draft is not None:
            draft = _turn(chat, keyboard, draft)
    if chat.conversation.id != UNSAVED:
        chat.say(f"To go on: mlx-run chat --resume {chat.conversation.id}")


def _greet(chat: Chat) -> None:
    chat.say(f"Chatting with {chat.model.name}. /help lists the commands; Ctrl-D leaves.")
    messages = chat.conversation.messages
    if messages:
        shown = messages[-_RECAP_MESSAGES:]
        part = f" (the last {len(shown)} of {len(messages)} messages)" if len(shown) < len(messages) else ""
        chat.say(f"Conversation {chat.conversation.id}: {chat.conversation.title}{part}")
        print_messages(chat.console, shown, question_lines=_RECAP_QUESTION_LINES)
        if messages[-1].role == "user":
            chat.say("That message has no reply. /retry asks again.")


def _turn(chat: Chat, keyboard: Keyboard, draft: str) -> str | None:
    """Read and obey one line. Returns the text for the next prompt, or None to leave."""
    line = ""
    try:
        line = keyboard.read(draft)
        chat.console.line()
        obey(chat, argument_text(line, "What you typed"))
    except EOFError:
        return None
    except KeyboardInterrupt:
        chat.say("Stopped." if line else "Ctrl-D leaves.")
    except Error as error:
        chat.say(str(error), "red")
    else:
        return ""
    return "" if is_command(line) else line
