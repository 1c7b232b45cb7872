"""The chat from its greeting to its last line."""

from mlx_run.app.chat.conversation import UNSAVED
from mlx_run.app.system.plaintext import argument_text
from mlx_run.app.system.signals import exiting_on_signals
from mlx_run.app.terminal.commands import CommandCompleter, holds_a_message, obey
from mlx_run.app.terminal.keyboard import Keyboard
from mlx_run.app.terminal.session import Session
from mlx_run.errors import Error

_RECALLED, _LONGEST_RECALLED = 1000, 2000


def converse(session: Session) -> None:
    # Recalled from the conversations, not from a file of its own, so that deleting one leaves no copy behind.
    earlier = session.chat.history.recent_questions(_RECALLED, _LONGEST_RECALLED)
    keyboard = Keyboard(CommandCompleter(session), earlier[::-1])
    with exiting_on_signals(), keyboard.held():
        _greet(session)
        while _step(session, keyboard):
            session.settle()
    if problem := session.save():
        session.say(f"The last messages are not saved. {problem}", "red")
    if session.conversation.id != UNSAVED:
        session.say(f"To go on: mlx-run chat --resume {session.conversation.id}")


def _greet(session: Session) -> None:
    session.say(f"Chatting with {session.model.name}. /help lists the commands; Ctrl-D leaves.")
    conversation = session.conversation
    if conversation.messages:
        session.say(f"Conversation {conversation.id}: {conversation.title}")
        session.recap(conversation.messages)
        if conversation.messages[-1].role == "user":
            session.say("That message has no reply. /retry asks again.")
    elif conversation.system:
        session.say(f"System prompt: {conversation.system}")
    if conversation.children(conversation.tip):
        session.say("Later messages were taken back. /redo brings them back.")
    session.settle()


def _step(session: Session, keyboard: Keyboard) -> bool:
    """Read and obey one line. Returns whether to go on."""
    line, draft, session.draft = "", session.draft, ""
    try:
        line = keyboard.read(draft, session.has_news, session.tell_news)
        session.console.line()
        obey(session, argument_text(line, "What you typed"))
    except EOFError:
        return False
    except KeyboardInterrupt:
        session.say("Stopped." if line else "Ctrl-D leaves.")
    except Error as error:
        session.say(str(error), "red")
    else:
        return True
    session.draft = line if holds_a_message(line) else ""
    if session.chat.deleted:
        session.tell_news()
    return True
