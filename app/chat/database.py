"""The SQLite file: its format, its privacy and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from mlx_run.app.chat.conversation import Message, title_for
from mlx_run.app.chat.search import search_words
from mlx_run.errors import Error, InputError
from mlx_run.home import make_private

LOCK_WAIT_SECONDS = 30

MIGRATIONS = [
    [
        """CREATE TABLE conversations (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            title TEXT NOT NULL,
            model TEXT NOT NULL,
            system TEXT NOT NULL,
            options TEXT NOT NULL,
            created REAL NOT NULL,
            updated REAL NOT NULL
        )""",
        "CREATE INDEX conversations_by_time ON conversations (updated)",
        """CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
            role TEXT NOT NULL,
            content TEXT NOT NULL,
            reasoning TEXT NOT NULL,
            model TEXT NOT NULL,
            finish_reason TEXT,
            stats TEXT,
            notices TEXT NOT NULL,
            created REAL NOT NULL
        )""",
        "CREATE INDEX messages_by_conversation ON messages (conversation)",
        """CREATE TABLE search (
            conversation INTEGER PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
            words TEXT NOT NULL
        )""",
    ],
    [
        "ALTER TABLE conversations ADD renamed INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE conversations ADD tip INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE conversations ADD revision INTEGER NOT NULL DEFAULT 1",
        "ALTER TABLE messages ADD attachments TEXT NOT NULL DEFAULT '[]'",
        "ALTER TABLE messages ADD parent INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE messages ADD writer INTEGER",
        "ALTER TABLE messages ADD revision INTEGER NOT NULL DEFAULT 1",
        """UPDATE messages AS m SET parent =
            coalesce((SELECT max(id) FROM messages WHERE conversation = m.conversation AND id < m.id), 0)""",
        """UPDATE conversations AS c SET
            tip = coalesce((SELECT max(id) FROM messages WHERE conversation = c.id), 0),
            renamed = title IS NOT (SELECT title_for(content) FROM messages WHERE conversation = c.id ORDER BY id)""",
        "DROP INDEX messages_by_conversation",
        "CREATE INDEX messages_by_revision ON messages (conversation, revision)",
        "DROP TABLE search",
        # A row for each message, so that saving one costs the same in any conversation. Message 0 is the title.
        """CREATE TABLE search (
            conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
            message INTEGER NOT NULL,
            words TEXT NOT NULL,
            UNIQUE (conversation, message)
        )""",
        """INSERT INTO search SELECT id, 0, search_words(title) FROM conversations
            UNION ALL SELECT conversation, id, search_words(content) FROM messages""",
    ],
]
"""Entry n holds the statements that turn format n into format n + 1. Add entries; never change a released one."""


class HistoryError(Error):
    """The store of conversations cannot be read or written."""


@contextmanager
def transaction(path: Path, *, write: bool = False) -> Iterator[sqlite3.Connection]:
    """One transaction on a connection of its own, so any thread may call.

    The journal is SQLite's default one, which is removed at each commit: a write-ahead log would keep deleted text.
    """
    try:
        with closing(_upgraded(path) if write else _readable(path)) as database:
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield database
            database.commit()
    except UnicodeEncodeError as error:
        raise InputError("The text is not valid Unicode; convert it to UTF-8.") from error
    except (OSError, sqlite3.OperationalError) as error:
        raise HistoryError(f"Cannot use {path} ({error}); check its permissions and the free disk space.") from error
    except sqlite3.DatabaseError as error:
        raise HistoryError(f"{path} is damaged ({error}); move it away to start a new history.") from error


def _connect(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS, isolation_level=None)
    database.row_factory = sqlite3.Row
    database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
    return database


def _upgraded(path: Path) -> sqlite3.Connection:
    """The store, made private and brought to the latest format."""
    make_private(path.parent).chmod(0o700)
    database = _connect(path)
    path.chmod(0o600)  # SQLite gives the journal the same mode
    return _migrated(database, path)


def _readable(path: Path) -> sqlite3.Connection:
    """Needs no writing: a store that is absent, or old and cannot be upgraded, is made in memory."""
    if not path.exists():
        return _migrated(_connect(":memory:"), path)
    try:
        return _migrated(_connect(path), path)
    except sqlite3.OperationalError:
        with closing(_connect(path)) as stored:
            _format(stored, path)  # raises if the store is locked, where a backup would wait for ever
            stored.backup(copy := _connect(":memory:"))
        return _migrated(copy, path)


def _format(database: sqlite3.Connection, path: Path) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise HistoryError(
            f"{path} has format {version}, and this release reads up to {len(MIGRATIONS)}; upgrade mlx-run."
        )
    return version


def _migrated(database: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    try:
        if _format(database, path) < len(MIGRATIONS):
            database.create_function("search_words", 1, search_words)
            database.create_function("title_for", 1, lambda text: title_for(Message("user", text)))
            database.execute("BEGIN IMMEDIATE")
            # The format is read again under the lock: another process may have just migrated.
            for statement in chain(*MIGRATIONS[_format(database, path) :]):
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
            database.commit()
    except BaseException:
        database.close()
        raise
    return database
