import json
import os
import signal
import subprocess
import sys

import pytest
from support.chats import save
from support.scripted import Script
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.api.model import Model
from mlx_run.app.chat.chat import Chat, Turn
from mlx_run.app.chat.store import History
from mlx_run.app.cli.sharing import Sharing
from mlx_run.app.library.catalog import STARTER

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def asked(cli, tiny, monkeypatch):
    """The messages and options that a command line gives the model."""

    def call(*arguments, code=0, **keywords):
        calls = []
        real = Model.stream_chat

        def spy(self, messages, *, progress, **options):
            calls.append(([(message["role"], message["content"]) for message in messages], options))
            return real(self, messages, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Model, "stream_chat", spy)
            assert cli("-m", tiny, "-n", 1, *arguments, **keywords).code == code
        return calls[0]

    return call


def test_every_spelling_prints_exactly_the_apis_reply(cli, tiny):
    model = mlx_run.load(tiny)
    expected = model.chat([{"role": "user", "content": "Hello you"}], max_tokens=12, temperature=0).text
    options = ["-m", tiny, "-n", 12, "--temp", -1]
    assert expected
    for line in (
        ["Hello you", *options],
        [*options, "prompt", "Hello", "you"],
        ["prompt", *options, "-p", "Hello you"],
    ):
        assert vars(cli(*line)) == {"code": 0, "out": expected, "err": ""}
    assert cli("--raw", "Hello", *options).out == model.generate("Hello", max_tokens=12, temperature=0).text


def test_piped_text_joins_the_prompt(asked):
    assert asked("Sum up", "-s", "Be brief", piped=b"\xef\xbb\xbfone\r\ntwo\r\n")[0] == [
        ("system", "Be brief"),
        ("user", "one\ntwo\n\nSum up"),
    ]
    assert asked(piped=b"alone\n")[0] == [("user", "alone\n")]


def test_escapes_are_read_only_with_e_and_never_in_piped_text(asked):
    assert asked(r"a\nb")[0] == [("user", r"a\nb")]
    messages, options = asked("-e", r"a\nb\\n\xc3\xa9\d", "--stop", r"\t", piped=rb"\n")
    assert (messages, options["stop"]) == ([("user", "\\n\n\na\nb\\né\\d")], ["\t"])


def test_options_reach_the_model(asked):
    line = "--temp 0.5 --top-k 3 --top-p 0.9 --min-p 0.1 --repeat-penalty 1.1 --presence-penalty 0.2 --seed 7 --json"
    assert asked("hi", *line.split(), "--stop", "a", "--stop", "b", "--no-think", "--no-draft", code=1)[1] == {
        "max_tokens": 1,
        "temperature": 0.5,
        "top_k": 3,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "seed": 7,
        "stop": ["a", "b"],
        "think": False,
        "draft": False,
        "schema": {"type": "object"},
    }


def test_a_schema_in_a_file(cli, tiny, machine):
    (machine / "schema.json").write_text('{"enum": ["yes", "no"]}')
    assert json.loads(cli("-m", tiny, "--schema", "schema.json", "Well?").out) in ("yes", "no")


@pytest.mark.parametrize(("limit", "remedy"), [(["-n", 3], "raise -n"), (["-c", 40], "raise -c")])
def test_json_that_is_cut_short_is_an_error(cli, tiny, limit, remedy):
    result = cli("-m", tiny, "--schema", '{"type": "array", "minItems": 99}', "Hi", *limit)
    assert (result.code, result.out.lstrip()[0], remedy in result.err.splitlines()[-1]) == (1, "[", True)


def test_files_are_attached_with_their_names(asked, machine):
    (machine / "a.py").write_bytes(b"\xef\xbb\xbfx = 1\r\n")
    (machine / "b.md").write_text("```")
    expected = "a.py:\n```\nx = 1\n```\n\nb.md:\n````\n```\n````\n\nWhy?"
    assert asked("-f", "a.py", "Why?", "--file", "b.md")[0] == [("user", expected)]


def test_a_file_that_the_model_will_not_see_is_pointed_out(cli, refused, tiny, machine):
    (machine / "a.py").write_text("x = 1")
    line = ["-m", tiny, "-n", 1, "explain", "a.py?"]
    assert "`-f a.py`" in cli(*line).err
    assert cli(*line, "-f", "a.py").err == cli(*line, piped=b"x = 1").err == cli(*line[:-1], "b.py" * 99).err == ""
    assert "b.py" in refused(*line, "-f", "b.py")


def test_an_empty_pipe_is_pointed_out(tiny):
    with start(tiny, "-n", "1", "Sum up", stdin=subprocess.PIPE) as process:
        assert (b"Standard input was empty" in process.communicate()[1], process.returncode) == (True, 0)


def test_what_is_saved_and_followed_up(cli, asked, refused, tiny, monkeypatch):
    def saved():
        return [[each.content for each in History().get(row.id).messages][::2] for row in History().listings()]

    cli("-m", tiny, "-n", 2, "In a pipe")
    assert "no conversation to continue" in refused("--continue", "Why?")
    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "isatty", lambda: True)
        for line in (["Secret", "--no-save"], ["Raw", "--raw"], ["One", "-s", "Be brief"]):
            assert cli("-m", tiny, "-n", 2, *line).code == 0
    assert saved() == [["One"]]
    answer = History().latest().messages[1].content
    assert cli("--continue", "Two", "-n", 2).code == 0  # with its own model: this machine has no default
    messages, _ = asked("--continue", "--no-save", "-s", "Be long", "Three")
    assert messages[:4] == [("system", "Be long"), ("user", "One"), ("assistant", answer), ("user", "Two")]
    assert (saved(), History().latest().system) == ([["One", "Two"]], "Be brief")


def test_a_follow_up_knows_its_conversations_limit_and_keeps_a_change_made_while_it_loads(cli, tiny, monkeypatch):
    def open_slowly(sharing, loading):
        Chat(History().get(1)).change(system="Chosen meanwhile")
        return open_model(sharing, loading)

    save("One", "1", model=str(tiny), system="Old", options={"max_tokens": 2, "temperature": 0})
    open_model, script = Sharing.open, Script(monkeypatch, tiny)
    monkeypatch.setattr(Sharing, "open", open_slowly)
    assert (cli("--continue", "Two").err, History().get(1).system) == ("", "Chosen meanwhile")
    assert "raise -n" in cli("--continue", "Three", "-s", "Given", "--schema", '{"const": "a long text"}').err
    assert "Given" in script.prompts[-1]


def test_a_follow_up_keeps_its_model_whatever_becomes_of_the_name(cli, machine, monkeypatch):
    def follow():
        assert cli("--continue", "More", "-n", 1).code == 0
        return History().latest().messages[-1].model

    write_tiny(machine / ".lmstudio/models/tests/own")
    other = write_tiny(machine / "work/tests/own")
    cli("alias", "mine", "tests/own")
    save("One", "1")
    cli("--continue", "Two", "-n", 1, "-m", "mine")
    assert follow() == "mine"
    cli("alias", "mine", other)
    assert follow() == "tests/own"
    monkeypatch.chdir(machine / "work")
    assert follow() == "tests/own"


@pytest.mark.parametrize(
    ("ending", "finish_reason"),
    [(signal.SIGTERM, "interrupted"), (signal.SIGHUP, "interrupted"), (signal.SIGINT, "cancelled")],
)
def test_a_signal_costs_a_saved_reply_no_word(cli, tiny, monkeypatch, ending, finish_reason):
    def add_and_signal(turn, piece):
        add(turn, piece)
        if len(turn.parts["text"]) == 3:
            signal.raise_signal(ending)

    def end_after_another(turn, **state):
        if ending == signal.SIGHUP:  # A closing terminal sends one through the shell, and the kernel another.
            signal.raise_signal(ending)
        end(turn, **state)

    add, end = Turn.add, Turn.end
    monkeypatch.setattr(Turn, "add", add_and_signal)
    monkeypatch.setattr(Turn, "end", end_after_another)
    Script(monkeypatch, tiny).say("one two three four five six")
    save("One", "1", model=str(tiny))
    unhandled = signal.default_int_handler if ending == signal.SIGINT else lambda *_: pytest.fail("It would die.")
    before = signal.signal(ending, unhandled)
    try:
        with pytest.raises(SystemExit) as ended:
            sys.exit(cli("--continue", "Count", "--no-draft").code)
    finally:
        assert signal.signal(ending, before) is unhandled
    reply = History().get(1).messages[-1]
    assert (ended.value.code, reply.finish_reason, reply.stats.reply_tokens >= 3) == (128 + ending, finish_reason, True)


def test_statistics_and_a_full_context_go_to_standard_error(cli, tiny, refused):
    result = cli("-m", tiny, "--raw", "Hello", "-c", 12, "--temp", 0, "--stats")
    assert "the context is full" in result.err
    assert "tok/s" in result.err
    assert "tok/s" not in result.out
    assert "12" in refused("-m", tiny, "-c", 12, "word " * 20)


def test_hf_repo_and_hf_file(cli, hub, tmp_path):
    hub.repos["o/r"] = {"a.gguf": write_tiny(tmp_path / "gguf", format="gguf").read_bytes(), "b.gguf": b"other"}
    assert cli("--hf-repo", "o/r", "--hf-file", "a.gguf", "-p", "hi", "-n", 1).code == 0
    assert list(hub.sent) == ["a.gguf"]


def test_the_starter_is_fetched_and_suggests_a_better_model_once(cli, hub, tiny, monkeypatch):
    monkeypatch.setattr("mlx_run.app.system.memory.memory_limit", lambda: 11 * 10**9)
    hub.repos[STARTER.ref] = {file.name: file.read_bytes() for file in tiny.iterdir()}
    first, second = cli("hi", "-n", 1), cli("hi", "-n", 1)
    assert (first.code, second.code, second.err) == (0, 0, "")
    assert "mlx-run default qwen3" in first.err


def test_infill_prints_the_apis_reply(cli, tiny):
    expected = mlx_run.load(tiny).infill("one ", " two", max_tokens=12, temperature=0).text
    assert (
        cli("infill", "-m", tiny, "--prefix", "one ", "--suffix", " two", "-n", 12, "--temp", 0).out == expected != ""
    )


def start(tiny, *arguments, stdin=subprocess.DEVNULL, **keywords):
    command = [sys.executable, "-m", "mlx_run", "-m", str(tiny), *arguments]
    return subprocess.Popen(command, stdin=stdin, **(PIPES | keywords))


def test_a_closed_pipe_ends_quietly(tiny):
    with start(tiny, "--schema", '{"const": 1}', "hi") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_ctrl_c_ends_quietly(tiny):
    def as_in_a_shell():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    endless = '{"type": "array", "items": {"const": 1}, "minItems": 5000}'
    with start(tiny, "--schema", endless, "hi", preexec_fn=as_in_a_shell) as process:
        assert process.stdout.read(1) == b"["
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)


def test_a_rank_does_not_wait_for_standard_input(tiny):
    with start(tiny, stdin=subprocess.PIPE, env=os.environ | {"MLX_RANK": "0"}) as process:
        assert process.wait(timeout=60) == 1
        assert b"There is no prompt" in process.stderr.read()


def test_a_trained_model_answers_and_stops(trained_folder):
    with start(trained_folder, "--temp", "0", "What is the capital of France?") as process:
        out, err = process.communicate()
    assert (b"Paris" in out, err, process.returncode) == (True, b"", 0)
