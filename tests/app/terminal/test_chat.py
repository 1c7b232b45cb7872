"""The chat's logic, with a model that says what it is told to."""

import io
import signal
from types import SimpleNamespace

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from rich.console import Console

from mlx_run.app.chat.conversation import Conversation
from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.store import History
from mlx_run.app.cli import run
from mlx_run.app.cli.options import Loading
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece, Reply
from mlx_run.app.terminal.chat import Chat
from mlx_run.app.terminal.commands import CommandCompleter, obey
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
def user(monkeypatch):
    """`user.enter(line, *steps)` types a line, has any reply follow the steps, and returns what was shown."""
    user = SimpleNamespace(loads=[])

    def stream_chat(messages, progress, **options):
        user.sent, user.options = [message["content"] for message in messages], options
        return ScriptedStream(user.steps)

    def load(loading):
        user.loads.append(loading)
        if "huge" in loading.ref:
            raise MemoryLimitError("It does not fit.")
        return SimpleNamespace(
            name=loading.ref, stream_chat=stream_chat, defaults=Options(), context_length=64, close=lambda: None
        )

    def enter(line, *steps):
        user.steps = steps
        with user.chat.console.capture() as shown:
            obey(user.chat, line)
        return " ".join(shown.get().split())

    monkeypatch.setattr(Loading, "load", load)
    user.chat = Chat(Console(file=io.StringIO()), History(), Conversation(), Loading("first", quantize=3))
    user.enter = enter
    return user


def saved(conversation_id=1):
    return [message.content for message in History().get(conversation_id).messages]


def test_turns_are_sent_shown_and_saved(user):
    user.enter("/system Be brief")
    assert user.enter("one", "**", "1**") == "A notice. 1"
    user.enter("/etc/hosts is what?", "2")
    assert user.sent == ["Be brief", "one", "**1**", "/etc/hosts is what?"]
    assert saved() == [*user.sent[1:], "2"]
    user.enter("/new")
    user.enter(" /new", "3")
    assert (user.sent, saved(2)) == (["Be brief", " /new"], [" /new", "3"])


def test_ctrl_c_keeps_the_reply_so_far(user):
    assert user.enter("one", "half", CTRL_C, "never").endswith("half Stopped.")
    user.enter("two", CTRL_C)
    user.enter("three", "3")
    assert user.sent == ["one", "half", "three"]
    assert saved() == ["one", "half", "two", "three", "3"]
    assert History().get(1).messages[1].finish_reason == "cancelled"


def test_only_a_finished_retry_replaces_the_reply(user):
    assert "Broken. /retry" in user.enter("one", "par", NumericalError("Broken."))
    assert saved() == ["one"]
    user.enter("/retry", "old")
    for failure in (CTRL_C, NumericalError("Broken.")):
        assert "earlier reply stands" in user.enter("/retry", "new", failure)
        assert saved() == ["one", "old"]
    user.enter("/retry", "new")
    assert (user.sent, saved()) == (["one"], ["one", "new"])


def test_a_greedy_model_samples_its_retry_unless_the_user_chose_that(user):
    user.chat.model.defaults = Options(temperature=0)
    user.enter("one", "1")
    assert user.options == {}
    user.enter("/retry", "2")
    assert (user.options, History().get(1).options) == ({"temperature": 0.7}, {})
    user.enter("/set temp 0")
    user.enter("/retry", "3")
    assert user.options == {"temperature": 0}


def test_settings_reach_the_model_and_the_store(user):
    user.enter("one", "1")
    for line in ("temp .5", "top-k=3", "think off", "stop 42", "seed 1", "seed default"):
        user.enter(f"/set {line}")
    user.enter("two", "2")
    assert user.options == History().get(1).options == {"temperature": 0.5, "top_k": 3, "think": False, "stop": "42"}
    assert "top_k 3" in user.enter("/set")


@pytest.mark.parametrize(
    "line",
    [
        *("/nope", "/retry", "/stats", "/new text", "/file missing", "/file /", "/file 'open", "/model ./missing"),
        *("/set colour 1", "/set temp hot", "/set temp NaN", "/set top_p 7", "/set seed 1.5", "/set think 2"),
        *("/set stop [1]", "/set max_tokens {}", "/set top_k null"),
    ],
)
def test_a_mistake_changes_nothing(user, line):
    user.enter("/model")
    before = user.chat.conversation
    with pytest.raises(Error):
        user.enter(line)
    assert (user.chat.conversation, user.chat.attachments, len(user.loads)) == (before, [], 1)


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
    assert [(each.ref, each.quantize) for each in user.loads[2:]] == [("first", 3), ("second", None)]
    assert [message.model for message in History().get(1).messages[1::2]] == ["first", "first", "second"]
    assert History().get(1).model == str(tmp_path / "second")


def test_a_store_that_fails_or_forgets_costs_no_message(user, monkeypatch):
    def full(*_, **__):
        raise HistoryError("The disk is full.")

    user.enter("one", "1")
    with monkeypatch.context() as patch:
        patch.setattr(History, "append", full)
        assert "Not saved" in user.enter("two", "2")
    user.enter("three", "3")
    History().delete(user.chat.conversation.id)
    assert "was deleted" in user.enter("four", "4")
    assert saved(user.chat.conversation.id) == ["one", "1", "two", "2", "three", "3", "four", "4"]


def test_completion(tmp_path):
    def offered(text):
        found = CommandCompleter().get_completions(Document(text), CompleteEvent())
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
