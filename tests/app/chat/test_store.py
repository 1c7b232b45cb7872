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

from mlx_run.app.chat import database
from mlx_run.app.chat.conversation import Conversation, Message, chat_messages
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.export import as_json
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.exchange.reply import Stats
from mlx_run.errors import InputError

HERE = Path(__file__).parent


def turns(*texts):
    return [Message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)]


def save(*texts):
    return History().append(Conversation("model"), *turns(*texts))


def contents(conversation):
    return [message.content for message in History().get(conversation.id).messages]


def found(query):
    return [listing.id for listing in History().listings(query)]


def stored_bytes():
    return b"".join(path.read_bytes() for path in History().path.parent.iterdir())


@given(st.text(), st.text(), st.text())
def test_any_text_comes_back_as_it_was(system, content, reasoning):
    reply = Message("assistant", content, reasoning, "phi3", "length", Stats(5, 4, 3, 2, 0.5, 0.25))
    saved = History().append(Conversation("phi3", system, {"stop": [content]}), reply)
    read = History().get(saved.id)
    assert (read.model, read.system, read.options) == ("phi3", system, {"stop": [content]})
    assert [replace(message, id=0, created=0.0) for message in read.messages] == [reply]


@pytest.mark.parametrize("version", range(1, len(database.MIGRATIONS) + 1))
def test_every_released_format_opens_whole(version):
    history = History()
    history.path.parent.mkdir()
    with closing(sqlite3.connect(history.path)) as old:
        old.executescript((HERE / f"format-{version}.sql").read_text(encoding="utf-8"))
    assert json.loads(as_json(map(history.get, [1, 3]))) == json.loads((HERE / "format.json").read_text())
    assert found("CAFE") == [1]
    assert save("new").id == 4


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
    assert contents(conversation) == contents(conversation) == ["kept"]


def test_a_newer_or_damaged_store_is_refused_untouched():
    save("kept")
    with closing(sqlite3.connect(History().path)) as newer:
        newer.execute("PRAGMA user_version = 99")
    for data, message in [(stored_bytes(), "format 99.*upgrade mlx-run"), (b"<html>" * 100, "damaged.*move it away")]:
        History().path.write_bytes(data)
        with pytest.raises(HistoryError, match=message):
            save("more")
        assert stored_bytes() == data


def test_only_the_user_can_read_the_store_and_its_journal(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_RUN_HOME", str(tmp_path / "home"))
    path = History().path
    umask = os.umask(0)
    try:
        with database.transaction(path, write=True):
            modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {"home": 0o700, "history": 0o700, "conversations.db": 0o600, "conversations.db-journal": 0o600}


def test_deleted_replaced_and_renamed_text_leaves_the_file():
    history = History()
    kept = save("question", "oldreply " * 2000)
    doomed = save("private " * 3000, "personal")
    history.update(kept.id, title="oldtitle")
    assert all(word in stored_bytes() for word in (b"private", b"personal", b"oldreply", b"oldtitle"))
    history.delete(doomed.id)
    history.append(kept, Message("assistant", "better"), keep=1)
    history.update(kept.id, title="fresh")
    assert not any(word in stored_bytes() for word in (b"private", b"personal", b"oldreply", b"oldtitle"))
    assert contents(kept) == ["question", "better"]
    assert (found("oldreply"), found("fresh better")) == ([], [kept.id])
    assert save("ids are not reused").id > doomed.id


def test_a_failed_edit_or_delete_changes_nothing():
    conversation = save("question", "reply")
    with pytest.raises(InputError, match="Unicode"):
        History().append(conversation, *turns("edited", "\ud800"), keep=0)
    for unknown in (99, -1, 2**70):
        with pytest.raises(ConversationNotFoundError):
            History().delete(conversation.id, unknown)
    assert contents(conversation) == ["question", "reply"]


def test_two_chats_in_one_conversation_keep_both_versions():
    shared = save("question", "reply")
    first = History().append(shared, *turns("more", "and more"))
    second = History().append(shared, Message("assistant", "retried"), keep=1)
    assert contents(first) == ["question", "reply", "more", "and more"]
    assert contents(second) == ["question", "retried"]


def test_pages_run_from_the_last_active():
    oldest, *_ = [save(f"number {n}") for n in range(5)]
    History().append(oldest, Message("assistant", "reply"))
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


def test_unanswered_questions_are_not_sent_again():
    messages = [Message("user", "lost"), *turns("asked", "answered", "again")]
    assert [turn["content"] for turn in chat_messages("be brief", messages)] == [
        *("be brief", "asked", "answered", "again")
    ]


WRITER = """
import sys
from mlx_run.app.chat.store import Conversation, History, Message
print(flush=True)
sys.stdin.readline()
conversation = Conversation()
for n in range(int(sys.argv[1])):
    conversation = History().append(conversation, Message("user", f"{n} " * 2000), Message("assistant", str(n)))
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
