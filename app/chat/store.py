"""The store of conversations. Any number of threads and processes may use it at once.

A message is never removed but with its whole conversation, so a reader catches up by fetching later revisions.
"""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from sqlite3 import Connection, Row
from typing import Any

from mlx_run.app.chat.conversation import (
    UNSAVED,
    Attachment,
    Conversation,
    Listing,
    Message,
    title_for,
    with_options,
)
from mlx_run.app.chat.database import transaction
from mlx_run.app.chat.search import excerpt, search_words
from mlx_run.app.exchange.reply import Stats
from mlx_run.errors import InputError
from mlx_run.home import home

MOST_SEARCH_WORDS = 100
LARGEST_INTEGER = 2**63 - 1
_TITLE = 0
"""In place of a message's id, in the table of search words."""


class ConversationNotFoundError(InputError):
    """No conversation has that id."""


class History:
    def __init__(self, path: Path | None = None) -> None:
        self.path = path or home() / "history" / "conversations.db"

    def get(self, conversation_id: int) -> Conversation:
        return self.reread(Conversation(id=conversation_id))

    def get_many(self, conversation_ids: Iterable[int]) -> list[Conversation]:
        with transaction(self.path) as database:
            return [_read(database, Conversation(id=each)) for each in conversation_ids]

    def latest(self) -> Conversation | None:
        return next((self.get(listing.id) for listing in self.listings(limit=1)), None)

    def reread(self, conversation: Conversation) -> Conversation:
        """The same object if nothing has changed."""
        with transaction(self.path) as database:
            return _read(database, conversation)

    def stamp(self) -> str:
        """Changes whenever any conversation does."""
        with transaction(self.path) as database:
            return str([*database.execute("SELECT total(id), total(revision) FROM conversations").fetchone()])

    def listings(self, query: str = "", *, limit: int | None = 50, offset: int = 0) -> list[Listing]:
        """The conversations whose title and messages hold every word of the query, last active first."""
        words = search_words(query).split()
        if len(words) > MOST_SEARCH_WORDS:
            raise InputError(f"A search takes at most {MOST_SEARCH_WORDS} words; use fewer.")
        matches = "AND EXISTS (SELECT 1 FROM search WHERE conversation = c.id AND instr(words, ?)) " * len(words)
        page = [min(count, LARGEST_INTEGER) for count in (-1 if limit is None else limit, offset)]
        with transaction(self.path) as database:
            rows = database.execute(
                f"""SELECT id, title, model, updated, (SELECT count(*) FROM messages WHERE conversation = c.id)
                FROM conversations AS c WHERE 1 {matches} ORDER BY updated DESC, id DESC LIMIT ? OFFSET ?""",
                [*words, *page],
            )
            found = [Listing(*row) for row in rows]
            return [_with_excerpt(database, each, words[0]) for each in found] if words else found

    def save(
        self, conversation: Conversation, messages: Iterable[Message], changes: Mapping[str, Any]
    ) -> tuple[Conversation, dict[int, int]]:
        """Write messages and changed fields in one step. An unsaved conversation is created.

        Returns it as it now is, with what others have written, and the ids that the unsaved messages were given.
        """
        now, ids = time.time(), dict[int, int]()
        with transaction(self.path, write=True) as database:
            if conversation.id == UNSAVED:
                conversation = replace(conversation, id=_put_conversation(database, replace(conversation, created=now)))
            stored = _read(database, conversation)
            stored = replace(stored, revision=stored.revision + 1, tree=(tree := dict(stored.tree)))
            for message in messages:
                message = replace(message, parent=ids.get(message.parent, message.parent))
                ids[message.id] = saved_as = _put_message(database, stored, message)
                tree[saved_as] = replace(message, id=saved_as)
            fields = {**changes, "options": with_options(stored.options, changes.get("options", {}))}
            stored = replace(stored, **fields, updated=now if ids else stored.updated)
            stored = replace(stored, tip=ids.get(stored.tip, stored.tip))
            if stored.messages and not stored.renamed:
                stored = replace(stored, title=title_for(stored.messages[0]))
            _put_conversation(database, stored)
        return stored, ids

    def delete(self, *conversation_ids: int) -> None:
        """Delete all of them or, if one is unknown, none. Their text is overwritten in the file."""
        with transaction(self.path, write=True) as database:
            for conversation_id in set(conversation_ids):
                _delete(database, conversation_id)

    def take_out(self, conversation_id: int) -> Conversation:
        """Delete it, and return all that it held for `put_back`."""
        with transaction(self.path, write=True) as database:
            conversation = _read(database, Conversation(id=conversation_id))
            _delete(database, conversation_id)
            return conversation

    def put_back(self, conversation: Conversation) -> None:
        """With its old ids, which are never given out again."""
        with transaction(self.path, write=True) as database:
            _put_conversation(database, conversation)
            for message in conversation.tree.values():
                _put_message(database, conversation, replace(message, writer=None))  # It may have given up.

    def recent_questions(self, limit: int, longest: int) -> list[str]:
        """What the user last wrote in any conversation, newest first."""
        with transaction(self.path) as database:
            rows = database.execute(
                """SELECT content FROM messages WHERE role = 'user' AND length(content) BETWEEN 1 AND ?
                ORDER BY id DESC LIMIT ?""",
                (longest, limit),
            )
            return [content for (content,) in rows]


def _find(database: Connection, conversation_id: int) -> Row:
    row: Row | None = None
    if UNSAVED < conversation_id <= LARGEST_INTEGER:
        row = database.execute("SELECT * FROM conversations WHERE id = ?", (conversation_id,)).fetchone()
    if row is None:
        raise ConversationNotFoundError(f"There is no conversation {conversation_id}; `mlx-run history` lists them.")
    return row


def _delete(database: Connection, conversation_id: int) -> None:
    _find(database, conversation_id)
    database.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))


def _read(database: Connection, known: Conversation) -> Conversation:
    fields = dict(_find(database, known.id))
    if fields["revision"] == known.revision > 0:
        return known
    rows = database.execute(
        "SELECT * FROM messages WHERE conversation = ? AND revision > ? ORDER BY id", (known.id, known.revision)
    )
    fields |= {"options": json.loads(fields["options"]), "renamed": bool(fields["renamed"])}
    return Conversation(**fields, tree={**known.tree, **{row["id"]: _message(row) for row in rows}})


def _message(row: Row) -> Message:
    fields = dict(row)
    del fields["conversation"], fields["revision"]
    fields["stats"] = row["stats"] and Stats(**json.loads(row["stats"]))
    fields["notices"] = tuple(json.loads(row["notices"]))
    fields["attachments"] = tuple(Attachment(**file) for file in json.loads(row["attachments"]))
    return Message(**fields)


def _put(database: Connection, table: str, columns: dict[str, Any]) -> int:
    """Insert a row, or update the one with its id. Returns the id."""
    columns["id"] = columns["id"] if columns["id"] > UNSAVED else None
    names, values = ", ".join(columns), ", ".join(f":{name}" for name in columns)
    updates = ", ".join(f"{name} = :{name}" for name in columns if name != "id")
    cursor = database.execute(
        f"INSERT INTO {table} ({names}) VALUES ({values}) ON CONFLICT (id) DO UPDATE SET {updates}", columns
    )
    return columns["id"] or cursor.lastrowid or UNSAVED


def _put_conversation(database: Connection, conversation: Conversation) -> int:
    columns = asdict(replace(conversation, tree={})) | {"options": json.dumps(conversation.options)}
    del columns["tree"]
    conversation_id = _put(database, "conversations", columns)
    _index(database, conversation_id, _TITLE, conversation.title)
    return conversation_id


def _put_message(database: Connection, conversation: Conversation, message: Message) -> int:
    columns = asdict(message) | {"conversation": conversation.id, "revision": conversation.revision}
    for name in ("stats", "notices", "attachments"):
        columns[name] = None if columns[name] is None else json.dumps(columns[name], ensure_ascii=False)
    message_id = _put(database, "messages", columns)
    _index(database, conversation.id, message_id, message.full_text)
    return message_id


def _index(database: Connection, conversation_id: int, message_id: int, text: str) -> None:
    database.execute("REPLACE INTO search VALUES (?, ?, ?)", (conversation_id, message_id, search_words(text)))


def _with_excerpt(database: Connection, listing: Listing, word: str) -> Listing:
    row = database.execute(
        """SELECT messages.* FROM search JOIN messages ON id = message
        WHERE search.conversation = ? AND instr(words, ?) ORDER BY message""",
        (listing.id, word),
    ).fetchone()
    return replace(listing, excerpt=excerpt(_message(row).full_text, word), match=row["id"]) if row else listing
