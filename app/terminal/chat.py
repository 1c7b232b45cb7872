"""One conversation with one model: asking, showing and saving."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from mlx_run.app.chat.conversation import (
    UNSAVED,
    Attachment,
    Conversation,
    Message,
    chat_messages,
    retry_options,
    title_for,
)
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.cli.options import Loading
from mlx_run.app.console.output import printable, progress_bar
from mlx_run.app.console.replies import describe_stats
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.app.library.resolve import local_path, resolve
from mlx_run.app.terminal.keyboard import on_interrupt
from mlx_run.app.terminal.screen import ReplyView
from mlx_run.errors import Error, InputError

if TYPE_CHECKING:
    from mlx_run.app.api.model import Model


class Chat:
    def __init__(
        self, console: Console, history: History, conversation: Conversation, loading: Loading, *, stats: bool = False
    ) -> None:
        self.console = console
        self.history = history
        self.conversation = conversation
        self.attachments: list[Attachment] = []
        """Files for the next message."""
        self._loading = loading
        self._model: Model | None = None
        self._stats = stats

    @property
    def model(self) -> "Model":
        return self._model or self._load(self._loading)

    def switch_model(self, ref: str) -> None:
        """Two models may not fit together, so the old one goes first; after a failure it loads again when needed."""
        with progress_bar() as progress:
            resolve(ref, progress=progress)
        if self._model:
            self._model.close()
        self._model = None
        # -q, -c and --force were chosen for the old model.
        self._load(Loading(ref, dtype=self._loading.dtype))

    def say(self, text: str, style: str = "dim") -> None:
        self.console.print(Text(printable(text) + "\n", style))

    def change(self, **settings: Any) -> None:
        """Set the conversation's `model`, `system` or `options`."""
        self.conversation = replace(self.conversation, **settings)
        if self.conversation.id != UNSAVED:
            try:
                self.history.update(self.conversation.id, **settings)
            except ConversationNotFoundError:
                self._unsave()

    def start_new(self) -> None:
        self.conversation = Conversation(self.conversation.model, self.conversation.system, self.conversation.options)
        self.attachments = []

    def send(self, words: str) -> None:
        """If this raises, the message was not taken. It is saved before the reply starts."""
        question = Message("user", "\n\n".join([*map(str, self.attachments), words]))
        self._answer([*self.conversation.messages, question], before_reply=lambda: self._take(question, words))

    def retry(self) -> None:
        messages = self.conversation.messages
        if not messages:
            raise InputError("There is nothing to retry yet: send a message first.")
        self._answer(messages if messages[-1].role == "user" else messages[:-1])

    def _load(self, loading: Loading) -> "Model":
        self._model, self._loading = loading.load(), loading
        # A path must lead to the same model when the conversation is resumed from another folder.
        self.change(model=str(local_path(loading.ref or "") or self._model.name))
        return self._model

    def _take(self, question: Message, words: str) -> None:
        self.conversation = replace(self.conversation, title=self.conversation.title or title_for(words))
        self._save(question)
        self.attachments = []

    def _answer(self, asked: Sequence[Message], before_reply: Callable[[], None] = lambda: None) -> None:
        model, turns = self.model, chat_messages(self.conversation.system, asked)
        options = self.conversation.options
        if len(asked) < len(self.conversation.messages):
            options = retry_options(options, model.defaults)
        with (
            progress_bar() as progress,
            model.stream_chat(turns, **options, progress=progress) as stream,
            on_interrupt(stream.cancel),
        ):
            before_reply()
            for line in stream.reply.notices:
                self.say(line)
            problem = self._show(stream)
            progress("Reading the prompt", 1, 1)  # a stopped prefill would leave its bar
            self._conclude(stream.reply, problem, keep=len(asked))

    def _show(self, pieces: Iterable[Piece]) -> Error | None:
        view = ReplyView(self.console)
        try:
            for piece in pieces:
                view.show(piece)
        except Error as error:
            return error
        finally:
            view.close()
        return None

    def _conclude(self, reply: Reply, problem: Error | None, *, keep: int) -> None:
        """A stopped reply is kept as far as it got, unless it would replace an earlier one."""
        stopped = reply.finish_reason == "cancelled"
        has_earlier = keep < len(self.conversation.messages)
        if problem or (stopped and (has_earlier or not reply.text.strip())):
            way_on = "The earlier reply stands." if has_earlier else "/retry asks again."
            self.say(f"{problem or 'Stopped.'} {way_on}", "red" if problem else "dim")
            return
        self._save(Message.from_reply(reply, self.model.name), keep=keep)
        if stopped:
            self.say("Stopped.")
        elif reply.finish_reason == "length":
            at_limit = reply.stats.reply_tokens == self.conversation.options.get("max_tokens")
            cause = "/set max_tokens default lifts that limit" if at_limit else "the context is full; /new empties it"
            self.say(f"Cut after {reply.stats.reply_tokens:,} tokens: {cause}.")
        elif not reply.text.strip():
            self.say("The reply is empty. /retry asks again.")
        if self._stats:
            self.say(describe_stats(reply.stats))

    def _save(self, message: Message, keep: int | None = None) -> None:
        before = self.conversation
        try:
            self.conversation = self.history.append(before, message, keep=keep)
        except ConversationNotFoundError:
            self._unsave()
            self._save(message, keep)
        except HistoryError as error:
            self.conversation = replace(before, messages=(*before.messages[:keep], message))
            self.say(f"Not saved, but kept until the next message saves it. {error}", "red")
        else:
            if before.id not in (UNSAVED, self.conversation.id):
                self.say(
                    f"This chat now differs from conversation {before.id}, so it is saved as {self.conversation.id}."
                )

    def _unsave(self) -> None:
        self.say(f"Conversation {self.conversation.id} was deleted meanwhile. Going on saves it again; /new does not.")
        self.conversation = replace(self.conversation, id=UNSAVED)
