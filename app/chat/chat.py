"""What send, retry, edit, stop and save mean, for every interface. Nothing here destroys a message.

chat = Chat(History().latest() or Conversation())
turn = chat.send("Hello")
with turn.open(model) as stream, turn.recording(stream) as pieces:
    for piece in pieces: ...
"""

import itertools
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlx_run.app.chat.conversation import ROOT, UNSAVED, Attachment, Conversation, Message, with_options
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.exchange.messages import Message as ModelMessage
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.errors import InputError
from mlx_run.progress import Progress, silent

if TYPE_CHECKING:
    from mlx_run.app.remote.model import AnyModel, AnyStream

SAVE_SECONDS = 1.0

unsaved_ids = itertools.count(-time.time_ns() // 1000, -1)
"""From the clock, so that one which a page still holds means nothing to a later server."""


class Chat:
    """A window on a conversation, for one thread at a time. What the store cannot take is kept until it can."""

    def __init__(self, conversation: Conversation, history: History | None = None) -> None:
        self.conversation = conversation
        """What this window shows: the stored conversation with what is unsaved, up to a tip of its own."""
        self.history = history or History()
        self.problem: HistoryError | None = None
        """Why something is not saved yet."""
        self.deleted = False
        """Another window has deleted it, and nothing more is written."""
        self._stored = conversation
        self._unsaved: dict[int, Message] = {}
        self._changes: dict[str, Any] = {}
        self._saved_as: dict[int, int] = {}
        self._undone: list[int] = []

    def send(self, text: str, attachments: Sequence[Attachment] = ()) -> "Turn":
        """Ask after the last message that is shown. If another window has gone on from there, this is a version."""
        return self._turn(Message("user", text, attachments=(*attachments,), parent=self.conversation.tip))

    def edit(self, text: str, message_id: int | None = None) -> "Turn":
        """Ask a new version of a question, with the same files. By default it is the last one."""
        old = self.question(message_id)
        return self._turn(Message("user", text, attachments=old.attachments, parent=old.parent))

    def retry(self, message_id: int | None = None) -> "Turn":
        """Get another version of a reply, or the first reply to a question."""
        return self._turn(self.question(message_id))

    def question(self, message_id: int | None = None) -> Message:
        """The message itself, or the question that it answers."""
        path = self.conversation.path_to(self.conversation.tip if message_id is None else self.find(message_id))
        question = next((message for message in reversed(path) if message.role == "user"), None)
        if question is None:
            raise InputError("There is no message yet: send one first.")
        return question

    def find(self, message_id: int) -> int:
        """The id that a message has now: it changes when the message is first saved."""
        message_id = self._saved_as.get(message_id, message_id)
        if message_id != ROOT and message_id not in self.conversation.tree:
            raise InputError("That message is not in this conversation: open the conversation again.")
        return message_id

    def written_elsewhere(self) -> set[int]:
        """The ids of the messages that this window did not write."""
        return self._stored.tree.keys() - self._saved_as.values()

    def look_at(self, tip: int) -> None:
        """Show the path to a message in this window alone."""
        self.conversation = replace(self.conversation, tip=self.find(tip))

    def show(self, message_id: int) -> None:
        """Go to a version, and the latest turns under it."""
        self.change(tip=self.conversation.latest_under(self.find(message_id)))

    def undo(self) -> Message:
        """Take back the last question and its reply. They stay in the tree."""
        question = self.question()
        self._undone.append(self.conversation.tip)
        self.change(tip=question.parent)
        return question

    def redo(self) -> None:
        """Bring back what this window last took back or, failing that, the latest turns after those shown."""
        shown = self.conversation
        if not shown.children(shown.tip):
            raise InputError("There is nothing to bring back.")
        undone = self.find(self._undone.pop()) if self._undone else ROOT
        follows = any(message.parent == shown.tip for message in shown.path_to(undone))
        self.change(tip=undone if follows else shown.latest_under(shown.tip))

    def rename(self, title: str) -> None:
        if not title.strip():
            raise InputError("A title cannot be empty; give it some text.")
        self.change(title=" ".join(title.split()), renamed=True)

    def change(self, **fields: Any) -> None:
        """Set fields of the conversation. `options` holds only those that change, with None to take one away."""
        self._changes |= fields | {"options": self._changes.get("options", {}) | fields.get("options", {})}
        self._compose(fields.get("tip", self.conversation.tip))
        self.save()

    def put(self, message: Message) -> int:
        """Add a message and show it or, if it has an id, save its later state. Returns its id: see `find`."""
        message = replace(message, id=self.find(message.id), parent=self.find(message.parent))
        is_new = message.id == UNSAVED
        message_id = next(unsaved_ids) if is_new else message.id
        self._unsaved[message_id] = replace(message, id=message_id)
        self.change(**{"tip": message_id} if is_new else {})
        return self.find(message_id)

    def save(self) -> None:
        """A conversation is first saved with a message."""
        if not (self._unsaved or (self._changes and self._stored.id != UNSAVED)):
            return
        try:
            self._stored, ids = self.history.save(self._stored, self._unsaved.values(), self._changes)
        except HistoryError as error:
            self.problem = error.with_traceback(None)
        except ConversationNotFoundError:
            self.deleted = True
        else:
            self._saved_as |= ids
            self._unsaved, self._changes, self.problem, self.deleted = {}, {}, None, False
            self._compose(ids.get(self.conversation.tip, self.conversation.tip))

    def refresh(self) -> None:
        """Learn what other windows have done. The shown path stays."""
        self.save()
        if self._stored.id == UNSAVED:
            return
        try:
            with suppress(HistoryError):
                self._stored, self.deleted = self.history.reread(self._stored), False
        except ConversationNotFoundError:
            self.deleted = True
        self._compose(self.conversation.tip)

    def follow(self) -> None:
        """Show the turns that another window has put after the shown ones."""
        latest = self._changes.get("tip", self._stored.tip)
        if self.conversation.tip in (ROOT, *(message.id for message in self.conversation.path_to(latest))):
            self._compose(latest)

    def _compose(self, tip: int) -> None:
        stored = self._stored
        if not (self._unsaved or self._changes) and tip == stored.tip:
            self.conversation = stored
            return
        options = with_options(stored.options, self._changes.get("options", {}))
        tree = {**stored.tree, **self._unsaved}
        self.conversation = replace(replace(stored, **self._changes), options=options, tip=tip, tree=tree)

    def _turn(self, question: Message) -> "Turn":
        if not question.full_text.strip():
            raise InputError("There is no question to reply to: write a message.")
        self.refresh()
        if self.deleted:
            raise ConversationNotFoundError("This conversation has been deleted in another window.")
        question = replace(question, id=self.find(question.id), parent=self.find(question.parent))
        if question.parent != ROOT and self.conversation.tree[question.parent].is_growing:
            raise InputError("Another window is still writing the last reply: wait for it, or stop it there.")
        if question.id == UNSAVED:  # The same words in the same place are the same question.
            versions = self.conversation.children(question.parent)
            same = (each for each in versions if (each.role, each.full_text) == ("user", question.full_text))
            question = next(same, question)
        return Turn(self, question)


class Turn:
    """A question and its reply. The reply is saved as it grows, so however it ends, what was written is kept."""

    def __init__(self, chat: Chat, question: Message) -> None:
        self.chat = chat
        self.question = question
        self.parts: dict[str, list[str]] = {"reasoning": [], "text": []}
        self.answer: Message | None = None
        """The reply as it was last saved. One that fails or is stopped before its first word is never saved."""
        conversation = chat.conversation
        self.tip = conversation.tip
        """The last message to show: the reply, once there is one."""
        self._asked = (*conversation.path_to(question.parent), question)
        self.system, self._options = conversation.system, conversation.options
        self._is_retry = question.id != UNSAVED and bool(conversation.children(question.id))
        self._model = ""
        self._reply = Reply()
        self._due = 0.0
        self._saved_parts = 0

    def begin(self) -> None:
        """Save and show the question."""
        if self.question.id == UNSAVED:
            self.question = replace(self.question, id=self.chat.put(replace(self.question, created=time.time())))
        elif self.question.id not in (message.id for message in self.chat.conversation.messages):
            self.chat.change(tip=self.question.id)
        self.tip = self.chat.conversation.tip

    def open(self, model: "AnyModel", progress: Progress = silent, **options: Any) -> "AnyStream":
        """Start the reply, from any thread. The model gets every shown message, answered or not."""
        messages: list[ModelMessage] = [{"role": "system", "content": self.system}] if self.system else []
        for message in self._asked:
            reasoning = {"reasoning_content": message.reasoning} if message.reasoning else {}
            messages.append({"role": message.role, "content": message.full_text, **reasoning})
        options = self._options | options
        # A model that is greedy by its own settings would only repeat itself. A temperature that the user set stands.
        if self._is_retry and model.defaults.temperature <= 0:
            options.setdefault("temperature", Options().temperature)
        stream = model.stream_chat(messages, **options, progress=progress)
        self._model, self._reply = model.name, stream.reply
        return stream

    def add(self, piece: Piece) -> None:
        if piece.reasoning or piece.text:
            self.parts["reasoning"].append(piece.reasoning)
            self.parts["text"].append(piece.text)

    def save_if_due(self) -> None:
        if len(self.parts["text"]) > self._saved_parts and time.monotonic() >= self._due:
            self._save(finish_reason="interrupted", writer=os.getpid())
            self._due = time.monotonic() + SAVE_SECONDS

    def end(self, *, failed: bool, stopped: bool = False) -> None:
        ending = "cancelled" if stopped else (not failed and self._reply.finish_reason) or "interrupted"
        if self.parts["text"] or ending in ("stop", "length"):
            self._save(finish_reason=ending, writer=None)

    @contextmanager
    def recording(self, stream: "AnyStream") -> Iterator[Iterable[Piece]]:
        """The whole turn, for a caller that iterates over the stream itself."""

        def pieces() -> Iterator[Piece]:
            for piece in stream:
                self.add(piece)
                yield piece
                self.save_if_due()  # after it is shown, so that the first word does not wait for the disk

        self.begin()
        try:
            yield pieces()
        except BaseException as error:
            self.end(failed=True, stopped=isinstance(error, KeyboardInterrupt))
            raise
        self.end(failed=False)

    def _save(self, **state: Any) -> None:
        self._saved_parts = len(self.parts["text"])
        answer = replace(
            self.answer or Message("assistant", "", model=self._model, parent=self.question.id, created=time.time()),
            content="".join(self.parts["text"]),
            reasoning="".join(self.parts["reasoning"]),
            stats=replace(self._reply.stats),
            notices=(*self._reply.notices,),
            **state,
        )
        self.answer = replace(answer, id=self.chat.put(answer))
        self.tip = self.answer.id
