"""The rules that the terminal and the page share."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import add_turns, every_version, fill_the_disk, save, shown, stored_bytes
from support.puppet import Puppet

from mlx_run.app.chat import chat as rules
from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import Attachment, Conversation, Message
from mlx_run.app.chat.export import as_json, as_markdown
from mlx_run.app.chat.store import ConversationNotFoundError, History
from mlx_run.app.exchange.reply import Piece
from mlx_run.errors import InputError


def answer(turn, text, ending="stop"):
    """Returns what the model was sent."""
    stream = turn.open(Puppet())
    turn.begin()
    turn.add(Piece(text))
    stream.reply.finish_reason = ending
    turn.end(failed=False)
    return [message["content"] for message in stream.messages]


def contents(chat):
    return [message.content for message in chat.conversation.messages]


def test_a_retry_in_a_stale_window_keeps_the_newer_turns():
    stale = Chat(save("one", "1"))
    add_turns(stale.conversation, "two", "2")
    assert answer(stale.retry(), "uno") == ["one"]
    assert (shown(), stale.conversation.version(stale.conversation.messages[1])) == (["one", "uno"], (2, 2))
    stale.show(2)
    assert shown() == contents(stale) == ["one", "1", "two", "2"]


def test_stopping_an_edit_or_a_retry_at_once_loses_nothing():
    chat = Chat(save("one", "1", "two", "2"))
    answer(chat.retry(), "", "cancelled")
    assert every_version() == shown() == ["one", "1", "two", "2"]
    answer(chat.retry(), "d", "cancelled")
    answer(chat.edit("first", 1), "", "cancelled")
    assert (shown(), every_version()) == (["first"], ["one", "1", "two", "2", "d", "first"])


def test_search_and_export_cover_every_version():
    chat = Chat(save("apple", "pear"))
    answer(chat.edit("plum"), "fig")
    assert [(each.title, each.match) for each in History().listings("pear plum")] == [("plum", 2)]
    (exported,) = json.loads(as_json([History().get(1)]))
    assert [(each["content"], each["parent"]) for each in exported["messages"]] == [("plum", None), ("fig", 3)]
    assert [(each["content"], each["parent"]) for each in exported["other_messages"]] == [("apple", None), ("pear", 1)]


def test_an_export_holds_files_in_the_content_and_ends_code_that_was_cut_off():
    question = Message("user", "Why?", attachments=(Attachment("a.py", "x = 1"),))
    conversation = save(question, Message("assistant", "````py\nx =", finish_reason="cancelled"))
    exported = json.loads(as_json([conversation]))[0]["messages"][0]
    assert (exported["content"], exported["typed"]) == ("a.py:\n```\nx = 1\n```\n\nWhy?", "Why?")
    assert as_markdown([conversation]).endswith("````py\nx =\n````\n\n*Stopped.*\n")


def test_a_title_follows_the_first_message_until_it_is_renamed():
    chat = Chat(save("one", "1"))
    other = Chat(chat.conversation)
    answer(chat.edit("first"), "1")
    assert History().get(1).title == "first"
    other.rename(" My \n title")
    answer(chat.edit("premier"), "1")
    assert History().get(1).title == "My title"


def test_the_model_sees_unanswered_questions_and_their_files():
    chat = Chat(Conversation(system="Be brief"))
    answer(chat.send("Read this", [Attachment("a.txt", "secret")]), "", "cancelled")
    assert answer(chat.send("Well?"), "Yes") == ["Be brief", "a.txt:\n```\nsecret\n```\n\nRead this", "Well?"]
    first = History().get(1).messages[0]
    assert (first.content, first.attachments) == ("Read this", (Attachment("a.txt", "secret"),))
    assert answer(chat.edit("Skim it", 1), "No")[1] == "a.txt:\n```\nsecret\n```\n\nSkim it"


def test_windows_change_only_the_settings_that_they_set():
    first, second = Chat(conversation := save("one", options={"seed": 1})), Chat(conversation)
    first.change(system="Be brief", options={"top_k": 3})
    second.change(options={"temperature": 0, "seed": None})
    assert (second.conversation.system, History().get(1).options) == ("Be brief", {"top_k": 3, "temperature": 0})


def test_a_reply_is_saved_at_its_first_word_and_then_once_a_second(monkeypatch):
    now = 0.0
    monkeypatch.setattr(rules.time, "monotonic", lambda: now)
    turn = Chat(Conversation()).send("Count")
    turn.begin()
    stored = []
    for word in "abcde":
        turn.add(Piece(word))
        turn.save_if_due()
        stored.append(shown()[-1])
        now += 0.5
    assert stored == ["a", "a", "abc", "abc", "abcde"]
    assert History().get(1).messages[-1].ending == "Being written in another window"


WRITER = """
import time
from mlx_run.app.chat.chat import Chat, Conversation, Piece
turn = Chat(Conversation()).send("Count")
turn.begin()
turn.add(Piece("1, 2"))
turn.save_if_due()
print(flush=True)
time.sleep(60)
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGHUP])
def test_a_killed_reply_is_there_and_says_so(ending):
    with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        os.kill(writer.pid, ending)
    reply = History().get(1).messages[-1]
    assert (reply.content, reply.finish_reason, reply.ending) == ("1, 2", "interrupted", "Cut off")


def test_a_deletion_elsewhere_is_not_undone_by_a_reply_or_a_message():
    chat = Chat(save("private", "1"))
    turn = chat.send("two")
    turn.begin()
    History().delete(1)
    answer(turn, "2")
    with pytest.raises(ConversationNotFoundError, match="another window"):
        chat.send("three")
    assert (chat.deleted, History().listings(), b"private" in stored_bytes()) == (True, [], False)


def test_nothing_is_asked_after_half_a_reply_that_is_still_being_written():
    turn = Chat(Conversation()).send("Count")
    turn.begin()
    turn.add(Piece("1, "))
    turn.save_if_due()
    assert (turn.question.id, turn.tip) == (1, 2)  # as a later server knows them
    other = Chat(History().get(1))
    with pytest.raises(InputError, match="still writing"):
        other.send("Why?")
    turn.add(Piece("2"))
    turn.end(failed=True)
    assert answer(other.send("Why?"), "So.") == ["Count", "1, 2", "Why?"]


def test_a_reply_that_was_deleted_in_the_middle_comes_back_as_cut_off():
    save("Count", Message("assistant", "1, ", finish_reason="interrupted", writer=os.getpid()))
    History().put_back(History().take_out(1))
    assert History().get(1).messages[1].ending == "Cut off"


def test_mistakes_change_nothing():
    chat = Chat(Conversation())
    for mistake in (chat.retry, chat.undo, lambda: chat.send(" \n"), lambda: chat.show(7), lambda: chat.rename(" ")):
        with pytest.raises(InputError):
            mistake()
    chat.change(system="Be brief")
    assert not Path(History().path).exists()


STEPS = st.tuples(
    st.integers(0, 1), st.sampled_from(["send", "edit", "retry", "undo", "show", "follow"]), st.booleans()
)


@given(st.lists(STEPS, min_size=3, max_size=12), st.randoms())
def test_whatever_two_windows_do_on_a_failing_disk_every_message_keeps_its_place(steps, chance):
    conversation = save("q", "a")
    windows, expected = [Chat(conversation), Chat(conversation)], {"q": ["q"], "a": ["q", "a"]}
    for number, (window, step, is_full) in enumerate(steps):
        chat = windows[window]
        with pytest.MonkeyPatch.context() as patch:
            if is_full:
                fill_the_disk(patch)
            if step == "follow":
                chat.refresh()
                chat.follow()
            elif step == "show" or not chat.conversation.messages:
                chat.show(chance.choice(list(chat.conversation.tree)))
            elif step == "undo":
                chat.undo()
            else:
                before = contents(chat)
                asked = {"send": [*before, f"q{number}"], "edit": [*before[:-2], f"q{number}"], "retry": before[:-1]}
                turn = chat.retry() if step == "retry" else getattr(chat, step)(f"q{number}")
                assert answer(turn, f"a{number}") == asked[step]
                expected |= {asked[step][-1]: asked[step], f"a{number}": [*asked[step], f"a{number}"]}
                assert contents(chat) == expected[f"a{number}"]
    for chat in windows:
        chat.save()
    stored = History().get(conversation.id)
    paths = [[each.content for each in stored.path_to(message_id)] for message_id in stored.tree]
    assert sorted(paths) == sorted(expected.values())
