"""Showing saved messages."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from mlx_run.app.chat.conversation import Message
from mlx_run.app.console.output import printable
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.terminal.screen import ReplyView

PROMPT = "> "


def print_messages(console: Console, messages: Iterable[Message], *, question_lines: int | None = None) -> None:
    """`question_lines` keeps only the end of a long question, which is where the user's words follow a file."""
    for message in messages:
        if message.role == "assistant":
            for line in message.notices:
                console.print(Text(printable(line) + "\n", "dim"), soft_wrap=True)
            view = ReplyView(console)
            view.show(Piece(message.content, message.reasoning))
            view.close()
            continue
        lines = printable(message.content).split("\n")
        if question_lines and len(lines) > question_lines:
            lines = [f"({len(lines) - question_lines} more lines)", *lines[-question_lines:]]
        console.print(Text(PROMPT + f"\n{' ' * len(PROMPT)}".join(lines) + "\n", "bold"), soft_wrap=True)
