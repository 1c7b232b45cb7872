"""Showing saved messages."""

from collections.abc import Iterable
from contextlib import closing

from rich.console import Console
from rich.text import Text

from mlx_run.app.chat.conversation import Conversation, Message
from mlx_run.app.console.output import printable
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.terminal.screen import ReplyView

PROMPT = "> "


def print_messages(
    console: Console, conversation: Conversation, messages: Iterable[Message], question_lines: int | None = None
) -> None:
    """`question_lines` keeps only the end of a long question, which is where the user's words follow a paste."""

    def remark(text: str) -> None:
        if text:
            console.print(Text(printable(text) + "\n", "dim"), soft_wrap=True)

    model = None
    for message in messages:
        number, count = conversation.version(message)
        marks = [f"‹ {number}/{count} ›" if count > 1 else ""]
        if message.role == "assistant":
            for line in message.notices:
                remark(line)
            with closing(ReplyView(console)) as view:
                view.add(Piece(message.content, message.reasoning))
            marks += [message.ending, message.model if message.model != model else ""]
            model = message.model
        else:
            files = [f"[{file.name}, {len(file.text):,} characters]" for file in message.attachments]
            lines = message.content.split("\n")
            if question_lines and len(lines) > question_lines:
                lines = [f"({len(lines) - question_lines} more lines)", *lines[-question_lines:]]
            text = printable("\n".join([*files, *lines])).replace("\n", "\n" + " " * len(PROMPT))
            console.print(Text(f"{PROMPT}{text}\n", "bold"), soft_wrap=True)
        remark(" · ".join(filter(None, marks)))
