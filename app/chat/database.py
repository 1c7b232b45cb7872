"""The SQLite file: its format, its privacy and its transactions."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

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
        make_private(path.parent).chmod(0o700)
        with closing(sqlite3.connect(path, timeout=LOCK_WAIT_SECONDS, isolation_level=None)) as database:
            path.chmod(0o600)  # SQLite gives the journal the same mode
            database.row_factory = sqlite3.Row
            database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
            outdated = _format(database, path) < len(MIGRATIONS)
            database.execute("BEGIN IMMEDIATE" if write or outdated else "BEGIN")
            _migrate(database, path)
            yield database
            database.commit()
    except UnicodeEncodeError as error:
        raise InputError("The text is not valid Unicode; convert it to UTF-8.") from error
    except (OSError, sqlite3.OperationalError) as error:
        raise HistoryError(f"Cannot use {path} ({error}); check its permissions and the free disk space.") from error
    except sqlite3.DatabaseError as error:
        raise HistoryError(f"{path} is damaged ({error}); move it away to start a new history.") from error


def _format(database: sqlite3.Connection, path: Path) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise HistoryError(
            f"{path} has format {version}, and this release reads up to {len(MIGRATIONS)}; upgrade mlx-run."
        )
    return version


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    # The format is read again under the lock: another process may have just migrated.
    for version in range(_format(database, path), len(MIGRATIONS)):
        for statement in MIGRATIONS[version]:
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {version + 1}")
