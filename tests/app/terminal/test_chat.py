"""The chat's logic, with a model that says what it is told to."""

import io
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console
from support.chats import add_turns, every_version, fill_the_disk
from support.chats import shown as saved

from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import Conversation
from mlx_run.app.chat.defaults import new_conversation, own_model
from mlx_run.app.chat.store import History
from mlx_run.app.cli import run
from mlx_run.app.cli.options import complete_model
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.app.terminal.commands import CommandCompleter, holds_a_message, obey
from mlx_run.app.terminal.session import Session
from mlx_run.errors import Error, InputError, MemoryLimitError, NumericalError

CTRL_C = object()


class ScriptedStream:
    def __init__(self, steps):
        self.steps, self.reply = steps, Reply(notices=["A notice."])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def cancel(self):
        self.reply.finish_reason = "cancelled"

    def __iter__(self):
        for step in self.steps:
            if isinstance(step, Error):
                raise step
            if step is CTRL_C:
                signal.raise_signal(signal.SIGINT)
            elif not self.reply.finish_reason:
                self.reply.text += step
                yield Piece(step)
        self.reply.finish_reason = self.reply.finish_reason or "stop"


@pytest.fixture
def user():
    """`user.enter(line, *steps)` types a line, has any reply follow the steps, and returns what was shown."""
    user = SimpleNamespace(loads=[])

    def stream_chat(messages, progress, **options):
        user.sent, user.options = [message["content"] for message in messages], options
        return ScriptedStream(user.steps)

    def load(ref):
        user.loads.append(ref)
        if ref == "huge":
            raise MemoryLimitError("It does not fit.")
        name, path = ref or "first", Path(ref or "/models/first").absolute()
        return SimpleNamespace(
            name=name, path=path, stream_chat=stream_chat, defaults=Options(), context_length=64, close=lambda: None
        )

    def sees(action):
        with user.session.console.capture() as shown:
            action()
            user.session.settle()
        return " ".join(shown.get().split())

    def enter(line, *steps):
        user.steps = steps
        return sees(lambda: obey(user.session, line))

    user.session = Session(Console(file=io.StringIO()), Chat(Conversation()), load, complete_model)
    user.enter = enter
    user.waits = lambda: sees(lambda: user.session.has_news() and user.session.tell_news())
    return user


def test_turns_are_sent_shown_and_saved(user):
    user.enter("/system Be brief")
    assert user.enter("one", "**", "1**") == "A notice. 1"
    user.enter("/etc/hosts is what?", "2")
    assert user.sent == ["Be brief", "one", "**1**", "/etc/hosts is what?"]
    assert saved() == [*user.sent[1:], "2"]
    user.enter("/new")
    user.enter(" /new", "3")
    assert (user.sent, saved(2)) == (["Be brief", " /new"], [" /new", "3"])


@pytest.mark.parametrize(("count", "cause"), [(3, "model's own limit"), (2, "lifts that"), (1, "context is full")])
def test_a_cut_reply_names_the_limit_that_it_met(user, count, cause):
    stream = ScriptedStream([])
    stream.reply.finish_reason, stream.reply.stats.reply_tokens = "length", count
    vars(user.session.model).update(defaults=Options(max_tokens=3), stream_chat=lambda *_, **__: stream)
    user.enter(f"/set max_tokens {'default' if count == 3 else 2}")
    assert cause in user.enter("one")


def test_ctrl_c_keeps_the_reply_so_far(user):
    assert user.enter("one", "half", CTRL_C, "never").endswith("half Stopped.")
    user.enter("two", CTRL_C)
    user.enter("three", "3")
    assert user.sent == ["one", "half", "two", "three"]
    assert saved() == ["one", "half", "two", "three", "3"]
    assert History().get(1).messages[1].finish_reason == "cancelled"


def test_a_retry_adds_a_version_however_it_ends(user):
    assert "Broken. /retry" in user.enter("one", "par", NumericalError("Broken."))
    assert History().get(1).messages[1].ending == "Cut off"
    assert "version 2/2" in user.enter("/retry", "whole")
    assert "/2" not in user.enter("/retry", CTRL_C)
    assert saved() == ["one", "whole"]
    user.enter("/retry", "w", CTRL_C)
    assert (user.sent, every_version()) == (["one"], ["one", "par", "whole", "w"])
    assert "2.1 par 2.2 whole > 2.3 w" in user.enter("/version")
    assert "whole ‹ 2/3 › · first" in user.enter("/version 2")
    assert saved() == ["one", "whole"]


def test_edit_undo_and_the_way_back(user):
    user.enter("one", "1")
    user.enter("two", "2")
    user.enter("/edit")
    assert user.session.draft == "/edit two"
    assert "That message is version 2/2" in user.enter("/edit deux\nlignes", "II")
    assert user.sent == ["one", "1", "deux\nlignes"]
    user.enter("/undo")
    assert saved() == ["one", "1"]
    assert "II" in user.enter("/redo")
    user.enter("/undo")
    user.enter("/edit un", "I")
    assert saved() == ["un", "I"]
    user.enter("/version 1.1")
    user.enter("/version 3.1")
    assert saved() == ["one", "1", "two", "2"]


def test_redo_brings_back_the_versions_that_were_taken_back_one_by_one(user):
    user.enter("one", "1")
    user.enter("two", "2")
    user.enter("/retry", "II")
    for line in ("/version 1", "/undo", "/undo", "/redo"):
        user.enter(line)
    assert saved() == ["one", "1"]
    user.enter("/redo")
    assert saved() == ["one", "1", "two", "2"]


def test_an_edit_keeps_its_indent_and_comes_back_if_it_is_refused(user):
    user.enter("    return 1", "1")
    user.enter("/edit")
    user.enter(user.session.draft + "0", "10")
    assert user.sent == ["    return 10"]
    lines = ["/ed two", "/edit\ntwo", "/etc/hosts", "/edit", "/e", "/nope two"]
    assert list(filter(holds_a_message, lines)) == lines[:3]


def test_no_escape_in_a_version_reaches_the_terminal(user):
    user.enter("one", "\x1b]0;title\x9b2J")
    user.enter("/retry", "1")
    assert "2.1 ␛]0;title2J" in user.enter("/version")


def test_news_of_another_window(user):
    user.enter("one", "1")
    assert user.waits() == ""
    add_turns(History().get(1), "two", "2")
    assert user.waits() == "From another window: > two 2"
    add_turns(replace(History().get(1), tip=2), "deux", "II")
    assert "added a version" in user.waits()
    add_turns(user.session.conversation, "unseen", "U")
    assert "version 2/2" in user.enter("three", "3")
    assert user.sent == ["one", "1", "two", "2", "three"]
    assert "added a version" in user.waits()
    Chat(History().get(1)).change(system="Be brief")
    assert "changed the settings" in user.waits()
    assert user.waits() == ""
    History().delete(1)
    assert "was deleted" in user.waits()
    user.enter("fresh", "F")
    assert (saved(2), len(History().listings())) == (["fresh", "F"], 1)


def test_defaults_change_only_when_asked(user):
    user.enter("/system Be brief")
    user.enter("/set temp 0.2")
    assert new_conversation() == Conversation()
    user.enter("/default")
    user.enter("/set temp 1")
    assert new_conversation() == Conversation(system="Be brief", options={"temperature": 0.2})


def test_a_default_model_that_is_a_path_is_saved_as_one(user):
    user.enter("one", "1")
    with pytest.raises(Error, match="/models/first, is gone"):
        own_model(History().get(1))


def test_a_greedy_model_samples_its_retry_unless_the_user_chose_that(user):
    user.session.model.defaults = Options(temperature=0)
    user.enter("one", "1")
    assert user.options == {}
    user.enter("/retry", "2")
    assert (user.options, History().get(1).options) == ({"temperature": 0.7}, {})
    user.enter("/set temp 0")
    user.enter("/retry", "3")
    assert user.options == {"temperature": 0}


def test_settings_reach_the_model_and_the_store(user):
    user.enter("one", "1")
    for line in ("temp .5", "top-k=3", "think off", "reasoning_effort low", "stop 42", "seed 1", "seed default"):
        user.enter(f"/set {line}")
    user.enter("two", "2")
    expected = {"temperature": 0.5, "top_k": 3, "think": False, "reasoning_effort": "low", "stop": ["42"]}
    assert user.options == History().get(1).options == expected
    assert "top_k 3" in user.enter("/set")


@pytest.mark.parametrize(
    "line",
    [
        *("/nope", "/retry", "/stats", "/new text", "/file missing", "/file /", "/file 'open", "/model ./missing"),
        *("/set colour 1", "/set temp hot", "/set temp NaN", "/set top_p 7", "/set seed 1.5", "/set think 2"),
        *(
            "/set stop [1]",
            "/set max_tokens {}",
            "/set top_k null",
            "/set reasoning_effort lots",
            "/edit",
            "/undo",
            "/redo",
            "/version 1",
        ),
    ],
)
def test_a_mistake_changes_nothing(user, line):
    user.enter("/model")
    before = user.session.conversation
    with pytest.raises(Error):
        user.enter(line)
    assert (user.session.conversation, user.session.attachments, len(user.loads)) == (before, [], 1)


def test_files_go_with_the_next_message_only(user, tmp_path):
    (tmp_path / "my notes.md").write_bytes(b"\xef\xbb\xbf```\r\ncode\r\n")
    (tmp_path / "b").write_text("plain")
    user.enter(f"/file {tmp_path}/my notes.md")
    user.enter("/file none")
    user.enter(f"/file {tmp_path}/my\\ notes.md '{tmp_path}/b' ")
    user.enter("Summarise", "1")
    user.enter("Thanks", "2")
    assert user.sent == ["my notes.md:\n````\n```\ncode\n````\n\nb:\n```\nplain\n```\n\nSummarise", "1", "Thanks"]
    assert History().get(1).title == "Summarise"


def test_a_model_that_fails_to_load_leaves_the_old_one(user, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("huge", "second"):
        (tmp_path / name).touch()
    user.enter("one", "1")
    with pytest.raises(MemoryLimitError):
        user.enter("/model huge")
    user.enter("two", "2")
    user.enter("/model second")
    user.enter("three", "3")
    assert user.loads == [None, "huge", None, "second"]
    assert [message.model for message in History().get(1).messages[1::2]] == ["first", "first", "second"]
    assert History().get(1).model == str(tmp_path / "second")


def test_a_full_disk_costs_no_message(user, monkeypatch):
    user.enter("one", "1")
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        assert "Not saved" in user.enter("two", "2")
        user.enter("/new")
    assert user.waits() == ""
    assert saved() == ["one", "1", "two", "2"]


def test_completion(user, tmp_path):
    def offered(text):
        found = CommandCompleter(user.session).get_completions(Document(text), CompleteEvent())
        return [text[: len(text) + each.start_position] + each.text for each in found]

    (tmp_path / "a folder").mkdir()
    assert offered("/s") == ["/system", "/set", "/stats"]
    assert offered("/set top") == ["/set top_k", "/set top_p"]
    assert offered(f"/file {tmp_path}/a f") == [f"/file {tmp_path}/a folder/"]
    assert "/model phi3" in offered("/model ph")
    assert offered("a /s") == []


def test_the_chat_needs_a_terminal(capsys):
    assert run(["chat"]) == 1
    assert "needs a terminal" in capsys.readouterr().err


def test_a_near_miss_names_the_command(user):
    with pytest.raises(InputError, match="did you mean /retry"):
        user.enter("/rety")
    with pytest.raises(InputError, match="/system or /set or /stats"):
        user.enter("/s")
    assert "/retry" in user.enter("/he")


def test_the_shortest_forms_mean_retry_and_exit(user):
    user.enter("one", "1")
    assert ("2/2" in user.enter("/r", "2"), "3/3" in user.enter("/re", "3")) == (True, True)
    with pytest.raises(EOFError):
        user.enter("/e")
