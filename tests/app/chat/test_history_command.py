import json

import pytest
from support.chats import save

from mlx_run.app.chat.conversation import Message
from mlx_run.app.chat.store import History
from mlx_run.app.cli import run

ESCAPES = "\x1b]0;title\x07\x9b2J"


@pytest.fixture
def history(capsys):
    for question, reply in [("Bake bread", "Use **flour** and water."), (f"Odd {ESCAPES}", f"water {ESCAPES}")]:
        answer = Message("assistant", reply, "Hmm.", "phi3", notices=(f"About {question}",))
        save(question, answer, model=ESCAPES, system=ESCAPES)

    def command(*arguments, code=0):
        assert run(["history", *arguments]) == code
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == 1 or not code
        return out + err

    return command


def test_list_and_search(history):
    assert [line.split()[0] for line in history().splitlines()] == ["ID", "2", "1"]
    assert "There are more" in history("-n", "1")
    assert "Use **flour** and water." in history("search", "FLOUR")
    assert [row["id"] for row in json.loads(history("search", "water", "bread", "--json"))] == [1]
    assert "No conversation holds" in history("search", "yeast")


def test_options_may_come_before_the_subcommand(history):
    assert [row["id"] for row in json.loads(history("--json", "-n", "1", "search", "water").partition("There")[0])] == [
        2
    ]
    assert "show does not take --json" in history("--json", "show", "1", code=2)


def test_show_and_export(history):
    assert history("show", "1").endswith("> Bake bread\n\nAbout Bake bread\n\nHmm.\n\nUse flour and water.\n\nphi3\n\n")
    assert history("export", "1").endswith("## You\n\nBake bread\n\n## phi3\n\n> Hmm.\n\nUse **flour** and water.\n")
    exported = json.loads(history("export", "--all", "--json"))
    assert [each["messages"][0]["content"] for each in exported] == ["Bake bread", f"Odd {ESCAPES}"]


@pytest.mark.parametrize("arguments", ["list", "list --json", "search water", "show 2", "export 2", "export 2 --json"])
def test_no_escape_reaches_the_terminal(history, monkeypatch, arguments):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "dumb")
    shown = history(*arguments.split())
    assert "0;title" in shown
    assert not set(shown) & set("\x1b\x07\x9b")


def test_rename_and_delete(history):
    history("rename", "1", "Sour", "dough")
    assert "Sour dough" in history()
    assert "no conversation 7" in history("delete", "1", "7", code=1)
    assert "--all" in history("delete", code=1)
    assert "--yes" in history("delete", "--all", code=1)
    assert history("delete", "1") == "Deleted 1 conversation.\n"
    assert [listing.id for listing in History().listings()] == [2]
    history("delete", "--all", "--yes")
    assert "No conversations yet" in history()
