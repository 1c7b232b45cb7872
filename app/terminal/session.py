"""A chat in the terminal: its model, and what is printed of each step."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from mlx_run.app.chat.chat import Chat, Turn
from mlx_run.app.chat.conversation import UNSAVED, Attachment, Conversation, Message
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.defaults import model_ref
from mlx_run.app.console.output import printable, progress_bar
from mlx_run.app.console.replies import describe_stats
from mlx_run.app.exchange.reply import Reply
from mlx_run.app.library.resolve import resolve
from mlx_run.app.terminal.keyboard import on_interrupt
from mlx_run.app.terminal.screen import ReplyView
from mlx_run.app.terminal.transcript import print_messages
from mlx_run.errors import Error

if TYPE_CHECKING:
    from mlx_run.app.remote.model import AnyModel

_RECAP_MESSAGES, _RECAP_QUESTION_LINES = 4, 6


class Session:
    def __init__(
        self,
        console: Console,
        chat: Chat,
        load: Callable[[str | None], "AnyModel"],
        complete_model: Callable[[str], Iterable[str]],
        *,
        stats: bool = False,
    ) -> None:
        """`load(None)` gives the model that the command asked for."""
        self.console = console
        self.chat = chat
        self.complete_model = complete_model
        self.attachments: list[Attachment] = []
        """Files for the next message."""
        self.draft = ""
        """What the next prompt starts with."""
        self._load = load
        self._ref: str | None = None
        self._model: AnyModel | None = None
        self.peak_memory: int | None = None
        """A server's, if one wrote the last reply."""
        self._own_ref = ""
        self._stats = stats
        self._told = {message.id for message in chat.conversation.tree.values() if not message.is_growing}
        """The messages that are no news."""
        self._settings = self.conversation.system, self.conversation.options
        self._left_unsaved: list[Chat] = []

    @property
    def conversation(self) -> Conversation:
        return self.chat.conversation

    @property
    def model(self) -> "AnyModel":
        return self._model or self._use(self._ref)

    def switch_model(self, ref: str) -> None:
        """Two models may not fit together, so the old one goes first; after a failure it loads again when needed."""
        with progress_bar() as progress:
            resolve(ref, progress=progress)
        if self._model:
            self._model.close()
        self._model = None
        self._use(ref)

    def say(self, text: str, style: str = "dim") -> None:
        self.console.print(Text(printable(text) + "\n", style))

    def start_new(self) -> None:
        old = self.conversation
        self._left_unsaved += [self.chat] if self.chat.problem else []
        self.chat = Chat(Conversation(old.model, old.system, old.options), self.chat.history)

    def save(self) -> HistoryError | None:
        """Try again to save what the store could not take, and return why that still fails."""
        for chat in (chats := [*self._left_unsaved, self.chat]):
            chat.save()
        return next((chat.problem for chat in chats if chat.problem), None)

    def recap(self, messages: Sequence[Message]) -> None:
        """Print the last few."""
        if len(messages) > _RECAP_MESSAGES:
            self.say(f"The last {_RECAP_MESSAGES} of {len(messages):,} messages:")
        print_messages(self.console, self.conversation, messages[-_RECAP_MESSAGES:], _RECAP_QUESTION_LINES)

    def has_news(self) -> bool:
        """Whether another window has changed the conversation. A reply that it is writing is news once it ends."""
        self.save()
        self.chat.refresh()
        now, new = self.conversation, self.chat.written_elsewhere() - self._told
        has_changed = bool(new) or (now.system, now.options) != self._settings
        return self.chat.deleted or (has_changed and not any(now.tree[each].is_growing for each in new))

    def tell_news(self) -> None:
        if self.chat.deleted:
            self.say(f"Conversation {self.conversation.id} was deleted in another window. This is a new one.")
            self.start_new()
            return
        shown, new = len(self.conversation.messages), self.chat.written_elsewhere() - self._told
        self.chat.follow()
        now = self.conversation
        if added := [message for place, message in enumerate(now.messages) if place >= shown or message.id in new]:
            self.say("From another window:")
            self.recap(added)
        if new - {message.id for message in added}:
            self.say("Another window has added a version. /version lists them.")
        if (now.system, now.options) != self._settings:
            self.say("Another window has changed the settings. /system and /set show them.")
        self._told |= new
        self._settings = now.system, now.options

    def settle(self) -> None:
        """After each of the user's own steps, which are no news."""
        self._settings = self.conversation.system, self.conversation.options
        if self.chat.problem:
            self.say(f"Not saved, but kept until it can be. {self.chat.problem}", "red")

    def send(self, words: str) -> None:
        """If this raises, the message was not taken."""
        self.answer(self.chat.send(words, self.attachments))
        self.attachments = []

    def answer(self, turn: Turn) -> None:
        model, is_new = self.model, turn.question.id == UNSAVED
        with progress_bar() as progress, turn.open(model, progress) as stream, on_interrupt(stream.cancel):
            if self.conversation.model != self._own_ref:  # another window may have chosen another
                self.chat.change(model=self._own_ref)
            for line in stream.reply.notices:
                self.say(line)
            try:
                with closing(ReplyView(self.console)) as view, turn.recording(stream) as pieces:
                    for piece in pieces:
                        view.show(piece)
            except Error as error:
                self.say(f"{error} /retry asks again.", "red")
            else:
                progress("Reading the prompt", 1, 1)  # a stopped prefill would leave its bar
                self.peak_memory = stream.reply.peak_memory
                self._conclude(turn, stream.reply)
        if is_new:
            self._name_version("message", turn.question)
        if turn.answer:
            self._name_version("reply", turn.answer)

    def _name_version(self, kind: str, message: Message) -> None:
        number, count = self.conversation.version(self.conversation.tree[self.chat.find(message.id)])
        if count > 1:
            self.say(f"That {kind} is version {number}/{count}. /version shows the others.")

    def _use(self, ref: str | None) -> "AnyModel":
        self._model, self._ref = self._load(ref), ref
        self._own_ref = model_ref(self._model.name, self._model.path)
        self.chat.change(model=self._own_ref)
        return self._model

    def _conclude(self, turn: Turn, reply: Reply) -> None:
        if reply.finish_reason == "cancelled":
            self.say("Stopped." if turn.answer else "Stopped. /retry asks again.")
        elif reply.finish_reason == "length":
            causes = {
                self.model.defaults.max_tokens: "/set max_tokens N raises the model's own limit",
                self.conversation.options.get("max_tokens"): "/set max_tokens default lifts that limit",
            }
            cause = causes.get(reply.stats.reply_tokens, "the context is full; /new empties it")
            self.say(f"Cut after {reply.stats.reply_tokens:,} tokens: {cause}.")
        elif not reply.text.strip():
            self.say("The reply is empty. /retry asks again.")
        if self._stats:
            self.say(describe_stats(reply.stats, self.peak_memory))
