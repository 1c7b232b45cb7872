import errno
import json
import os
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import add_turns, save, shown, stored_bytes

from mlx_run.app.chat import database
from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import Attachment, Message
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.export import as_json
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.exchange.reply import Stats
from mlx_run.errors import InputError

HERE = Path(__file__).parent


def found(query):
    return [listing.id for listing in History().listings(query)]


def load_dump(version):
    History().path.parent.mkdir()
    with closing(sqlite3.connect(History().path)) as old:
        old.executescript((HERE / f"format-{version}.sql").read_text(encoding="utf-8"))


def assert_whole(version):
    exported = json.loads(as_json(History().get_many([1, 3])))
    if version == 1:  # What later formats add is empty, and its messages form one path.
        assert [each.pop("other_messages") for each in exported] == [[], []]
        messages = [message for each in exported for message in each["messages"]]
        assert all(each.pop("typed") == each["content"] for each in messages)
        assert [(each.pop("parent"), each.pop("attachments")) for each in messages] == [
            (parent, []) for parent in (None, 1, 2, 3, None)
        ]
    assert exported == json.loads((HERE / f"format-{version}.json").read_text())
    assert (found("CAFE more"), found("renamed")) == ([1], [3])


@given(st.text(), st.text(), st.text())
def test_any_text_comes_back_as_it_was(system, content, reasoning):
    reply = Message("assistant", content, reasoning, "phi3", "length", Stats(5, 4, 3, 2, 0.5, 0.25))
    question = Message("user", content, attachments=(Attachment(system, reasoning),))
    read = History().get(save(question, reply, model="phi3", system=system, options={"stop": [content]}).id)
    assert (read.model, read.system, read.options) == ("phi3", system, {"stop": [content]})
    assert [replace(message, id=0, parent=0, created=0.0) for message in read.messages] == [question, reply]


@pytest.mark.parametrize("version", range(1, len(database.MIGRATIONS) + 1))
def test_every_released_format_opens_whole(version):
    load_dump(version)
    assert_whole(version)
    assert [each.renamed for each in History().get_many([1, 3])] == [False, True]
    assert add_turns(History().get(3), "more").title == "Renamed"
    assert save("new").id == 4


@pytest.mark.parametrize("version", range(1, len(database.MIGRATIONS) + 1))
def test_a_read_only_disk_is_listed_searched_and_exported(version, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    def read_only(path, **options):
        return connect(path if path == ":memory:" else f"{path.as_uri()}?mode=ro", uri=True, **options)

    load_dump(version)
    before, connect = stored_bytes(), sqlite3.connect
    monkeypatch.setattr(Path, "chmod", refuse)
    monkeypatch.setattr(sqlite3, "connect", read_only)
    assert_whole(version)
    with pytest.raises(HistoryError, match="Read-only"):
        History().delete(1)
    assert stored_bytes() == before


def test_reading_makes_no_store(home):
    assert (History().listings(), History().latest(), (home / "history").exists()) == ([], None, False)


def test_a_migration_is_whole_or_not_at_all(monkeypatch):
    conversation = save("kept")
    step = ["CREATE TABLE tags (name TEXT)"]
    monkeypatch.setattr(database, "MIGRATIONS", [*database.MIGRATIONS, step])
    step.append("not SQL")
    before = stored_bytes()
    with pytest.raises(HistoryError):
        History().listings()
    assert stored_bytes() == before
    step.pop()
    assert shown(conversation.id) == shown(conversation.id) == ["kept"]


def test_a_newer_or_damaged_store_is_refused_untouched():
    save("kept")
    with closing(sqlite3.connect(History().path)) as newer:
        newer.execute("PRAGMA user_version = 99")
    for data, message in [(stored_bytes(), "format 99.*upgrade mlx-run"), (b"<html>" * 100, "damaged.*move it away")]:
        History().path.write_bytes(data)
        for use in (History().listings, lambda: History().delete(1)):
            with pytest.raises(HistoryError, match=message):
                use()
        assert stored_bytes() == data


def test_only_the_user_can_read_the_store_and_its_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_RUN_HOME", str(tmp_path / "home"))
    path = History().path
    umask = os.umask(0)
    try:
        with database.transaction(path, write=True) as store:
            store.execute("CREATE TABLE begun (a)")
            modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {"home": 0o700, "history": 0o700, "conversations.db": 0o600, "conversations.db-journal": 0o600}


def test_deleted_and_renamed_text_leaves_the_file():
    kept = Chat(save("question"))
    doomed = save(Message("user", "private " * 3000, attachments=(Attachment("a", "attached"),)), "personal")
    kept.rename("oldtitle")
    words = (b"private", b"personal", b"attached", b"oldtitle")
    assert all(word in stored_bytes() for word in words)
    History().delete(doomed.id)
    kept.rename("fresh")
    assert not any(word in stored_bytes() for word in words)
    assert (found("oldtitle"), found("fresh question")) == ([], [1])
    assert save("ids are not reused").id > doomed.id


def test_a_conversation_that_is_put_back_is_as_it_was():
    before = add_turns(replace(save("question", "reply"), tip=0), "edited")
    taken = History().take_out(1)
    assert b"question" not in stored_bytes()
    save("meanwhile")
    History().put_back(taken)
    assert (History().get(1), found("reply")) == (before, [1])


def test_a_failed_save_or_delete_changes_nothing():
    conversation = save("question", "reply")
    with pytest.raises(InputError, match="Unicode"):
        History().save(conversation, [Message("user", "more", id=-1), Message("user", "\ud800", id=-2)], {})
    for unknown in (99, -1, 2**70):
        with pytest.raises(ConversationNotFoundError):
            History().delete(conversation.id, unknown)
    assert History().get(1) == conversation


def test_pages_run_from_the_last_active():
    oldest, *_ = [save(f"number {n}") for n in range(5)]
    add_turns(oldest, Message("assistant", "reply"))
    pages = [History().listings(limit=2, offset=offset) for offset in (0, 2, 4, 2**70)]
    assert [[listing.id for listing in page] for page in pages] == [[1, 5], [4, 3], [2], []]
    assert (pages[0][0].title, pages[0][0].message_count) == ("number 0", 2)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("CAFE strasse", [1]),
        ("東京", [1]),
        ("caf sure", []),
        ("%", [2]),
        ("_", [2]),
        ("o'brien\"", [2]),
        ("' OR 1=1 --", []),
        ("*", []),
        (" ", [2, 1]),
    ],
)
def test_search_takes_words_as_text(query, expected):
    save("Un café", "Die Straße 私は東京に行く")
    save("100% sure_ly", "O'Brien\"")
    assert found(query) == expected


def test_an_excerpt_holds_the_match_however_folding_moves_it():
    save("title", "ßﬁ" * 500 + " the Nëedle\nis here " + "x " * 500)
    (listing,) = History().listings("needle")
    assert "the Nëedle is here" in listing.excerpt
    assert len(listing.excerpt) < 100


WRITER = """
import sys
from mlx_run.app.chat.store import Conversation, History, Message
print(flush=True)
sys.stdin.readline()
conversation = Conversation()
for n in range(int(sys.argv[1])):
    question = Message("user", f"{n} " * 2000, id=-1, parent=conversation.tip)
    turn = question, Message("assistant", str(n), id=-2, parent=-1)
    conversation, _ = History().save(conversation, turn, {"tip": -2})
    print(conversation.id, flush=True)
"""


def start_writers(count, rounds):
    """All of them meet a store that does not exist yet, at the same moment."""
    command = [sys.executable, "-c", WRITER, str(rounds)]
    writers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    return writers


def test_processes_and_threads_at_once_lose_nothing():
    writers = start_writers(3, 10)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save(f"thread {n}"), range(20)))
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0
    assert sorted(listing.message_count for listing in History().listings()) == [1] * 20 + [20] * 3


def test_a_killed_writer_leaves_all_that_it_finished():
    (writer,) = start_writers(1, 10_000)
    for _ in range(5):
        writer.stdout.readline()
    writer.kill()
    finished = 5 + len(writer.stdout.readlines())
    writer.communicate()
    replies = [message.content for message in History().get(1).messages[1::2]]
    assert replies in ([str(n) for n in range(finished + extra)] for extra in (0, 1))
