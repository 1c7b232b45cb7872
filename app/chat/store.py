"""The store of conversations. Any number of threads and processes may use it at once.

conversation = history.append(Conversation(model="phi3"), Message("user", "Hello"))
reply = model.chat(chat_messages(conversation.system, conversation.messages), **conversation.options)
conversation = history.append(conversation, Message.from_reply(reply, model.name))
"""

import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from sqlite3 import Connection, Row
from typing import Any

from mlx_run.app.chat.conversation import UNSAVED, Conversation, Listing, Message, title_for
from mlx_run.app.chat.database import transaction
from mlx_run.app.chat.search import distinct_words, excerpt
from mlx_run.app.exchange.reply import Stats
from mlx_run.errors import InputError
from mlx_run.home import home

MOST_SEARCH_WORDS = 100
LARGEST_INTEGER = 2**63 - 1


class ConversationNotFoundError(InputError):
    """No conversation has that id."""


class History:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or home() / "history" / "conversations.db"

    def get(self, conversation_id: int) -> Conversation:
        with transaction(self.path) as database:
            return _read(database, conversation_id)

    def listings(self, query: str = "", *, limit: int | None = 50, offset: int = 0) -> list[Listing]:
        """The conversations whose title and messages hold every word of the query, last active first."""
        words = distinct_words(query)
        if len(words) > MOST_SEARCH_WORDS:
            raise InputError(f"A search takes at most {MOST_SEARCH_WORDS} words; use fewer.")
        matches = " AND ".join(["instr(words, ?)"] * len(words))
        where = f"WHERE EXISTS (SELECT 1 FROM search WHERE conversation = c.id AND {matches})" if words else ""
        page = [min(count, LARGEST_INTEGER) for count in (-1 if limit is None else limit, offset)]
        with transaction(self.path) as database:
            rows = database.execute(
                f"""SELECT id, title, model, updated, (SELECT count(*) FROM messages WHERE conversation = c.id)
                FROM conversations AS c {where} ORDER BY updated DESC, id DESC LIMIT ? OFFSET ?""",
                [*words, *page],
            )
            found = [Listing(*row) for row in rows]
            if words:
                return [replace(each, excerpt=excerpt(_texts(database, each.id), words[0])) for each in found]
            return found

    def append(self, conversation: Conversation, *messages: Message, keep: int | None = None) -> Conversation:
        """Add messages in one step, and return the conversation as it now is. An unsaved one is created.

        With `keep`, they replace all but the first `keep` messages: to retry or edit, generate first and call this
        once the new reply is there. If another chat has changed the messages since `conversation` was read, both
        versions are kept: this one becomes a new conversation, with a new id.
        """
        now = time.time()
        kept = conversation.messages[:keep]
        with transaction(self.path, write=True) as database:
            if _is_current(database, conversation):
                conversation_id = conversation.id
                dropped = [(message.id,) for message in conversation.messages[len(kept) :]]
                database.executemany("DELETE FROM messages WHERE id = ?", dropped)
                database.execute("UPDATE conversations SET updated = ? WHERE id = ?", (now, conversation_id))
            else:
                messages = kept + messages
                title = conversation.title or title_for(messages[0].content if messages else "")
                database.execute(
                    "INSERT INTO conversations VALUES (NULL, ?, ?, ?, ?, ?, ?)",
                    (title, conversation.model, conversation.system, json.dumps(conversation.options), now, now),
                )
                (conversation_id,) = database.execute("SELECT last_insert_rowid()").fetchone()
            database.executemany(
                """INSERT INTO messages VALUES
                (NULL, :conversation, :role, :content, :reasoning, :model, :finish_reason, :stats, :notices, :created)
                """,
                [_columns(message, now) | {"conversation": conversation_id} for message in messages],
            )
            return _index(database, conversation_id)

    def update(
        self,
        conversation_id: int,
        *,
        title: str | None = None,
        model: str | None = None,
        system: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Conversation:
        """Rename a conversation or change its settings. None leaves a field as it is."""
        if title is not None and not (title := " ".join(title.split())):
            raise InputError("A title cannot be empty; give it some text.")
        with transaction(self.path, write=True) as database:
            _find(database, conversation_id)
            database.execute(
                """UPDATE conversations SET title = coalesce(?, title), model = coalesce(?, model),
                system = coalesce(?, system), options = coalesce(?, options) WHERE id = ?""",
                (title, model, system, None if options is None else json.dumps(options), conversation_id),
            )
            return _index(database, conversation_id)

    def delete(self, *conversation_ids: int) -> None:
        """Delete all of them or, if one is unknown, none. Their text is overwritten in the file."""
        with transaction(self.path, write=True) as database:
            for conversation_id in set(conversation_ids):
                _find(database, conversation_id)
                database.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))

    def recent_questions(self, limit: int) -> list[str]:
        """What the user last wrote in any conversation, newest first."""
        with transaction(self.path) as database:
            rows = database.execute(
                "SELECT content FROM messages WHERE role = 'user' ORDER BY id DESC LIMIT ?", (limit,)
            )
            return [content for (content,) in rows]


def _find(database: Connection, conversation_id: int) -> Row:
    row: Row | None = None
    if UNSAVED < conversation_id <= LARGEST_INTEGER:
        row = database.execute("SELECT * FROM conversations WHERE id = ?", (conversation_id,)).fetchone()
    if row is None:
        raise ConversationNotFoundError(f"There is no conversation {conversation_id}; `mlx-run history` lists them.")
    return row


def _read(database: Connection, conversation_id: int) -> Conversation:
    fields = dict(_find(database, conversation_id))
    rows = database.execute("SELECT * FROM messages WHERE conversation = ? ORDER BY id", (conversation_id,))
    fields["options"] = json.loads(fields["options"])
    return Conversation(**fields, messages=tuple(map(_message, rows)))


def _message(row: Row) -> Message:
    fields = dict(row)
    del fields["conversation"]
    fields["stats"] = row["stats"] and Stats(**json.loads(row["stats"]))
    fields["notices"] = tuple(json.loads(row["notices"]))
    return Message(**fields)


def _columns(message: Message, now: float) -> dict[str, Any]:
    fields = asdict(message)
    fields["stats"] = fields["stats"] and json.dumps(fields["stats"])
    return fields | {"notices": json.dumps(message.notices), "created": message.created or now}


def _is_current(database: Connection, conversation: Conversation) -> bool:
    if conversation.id == UNSAVED:
        return False
    _find(database, conversation.id)
    rows = database.execute("SELECT id FROM messages WHERE conversation = ? ORDER BY id", (conversation.id,))
    return [message_id for (message_id,) in rows] == [message.id for message in conversation.messages]


def _texts(database: Connection, conversation_id: int) -> list[str]:
    rows = database.execute("SELECT content FROM messages WHERE conversation = ? ORDER BY id", (conversation_id,))
    return [content for (content,) in rows]


def _index(database: Connection, conversation_id: int) -> Conversation:
    """Bring a changed conversation's search words up to date, and return it."""
    conversation = _read(database, conversation_id)
    text = " ".join([conversation.title, *(message.content for message in conversation.messages)])
    database.execute("REPLACE INTO search VALUES (?, ?)", (conversation_id, " ".join(distinct_words(text))))
    return conversation
