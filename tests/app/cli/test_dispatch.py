import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from support.cli_reference import PAGE, fresh_page
from support.hub import add_to_ollama, write

from mlx_run.app.cli import COMMANDS
from mlx_run.app.cli.dispatch import command_group


def command_for(arguments):
    group = command_group()
    with group.make_context("mlx-run", arguments) as context:
        return [*context._protected_args, *context.args]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("hello", "prompt hello"),
        ("Models", "prompt Models"),
        ("-m models hello", "prompt -m models hello"),
        ("hello models", "prompt hello models"),
        ("-p models", "prompt -p models"),
        ("-- models", "prompt -- models"),
        ("--json models", "models --json"),
        ("-m x --port 1 serve", "serve -m x --port 1"),
        ("", "chat"),
        ("-m x --no-think", "chat -m x --no-think"),
        ("--resume 3", "chat --resume 3"),
    ],
)
def test_the_command_that_is_meant_on_a_terminal(monkeypatch, typed, meant):
    monkeypatch.setattr("mlx_run.app.cli.dispatch.has_keyboard", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert command_for(typed.split()) == meant.split()


def test_a_pipe_never_starts_a_chat():
    assert command_for(["-m", "x"]) == ["prompt", "-m", "x"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("modles", "models"),
        ("list", "models"),
        ("run llama9", "chat -m"),
        ("run phi3 hello", "-m phi3 hello"),
        ("show phi3", "inspect phi3"),
        ("starter", "-m starter"),
    ],
)
def test_a_mistyped_command_starts_no_download(refused, hub, monkeypatch, typed, meant):
    for module in ("dispatch", "plain"):
        monkeypatch.setattr(f"mlx_run.app.cli.{module}.has_keyboard", lambda: True)
    assert f"try `mlx-run {meant}" in refused(*typed.split())
    assert not hub.requests


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--tmp", "1", "hi"], "No such option: --tmp"),
        (["hi", "--temp", "warm"], "--temp"),
        (["hi", "-m"], "requires an argument"),
        (["hi", "--dtype", "int4"], "bfloat16"),
        (["hi", "-c", "-5"], "--ctx-size"),
        (["- a list"], "Put `--` before"),
        (["pull", "."], "nothing to fetch"),
        (["pull"], "Missing argument"),
        (["models", "extra\nline\x1b[2J"], "extra"),
        ([], "There is no prompt"),
        (["infill"], "--prefix"),
        (["hi", "--top-p", "7"], "--top-p must be from 0 to 1"),
        (["hi", "--hf-file", "a.gguf"], "needs --hf-repo"),
        (["hi", "-m", "a", "--hf-repo", "a/b"], "only one"),
        (["hi", "--raw", "-s", "Be brief"], "--raw"),
        (["hi", "--schema", "{oops"], "not valid JSON"),
        (["hi", "--schema", "absent.json"], "Cannot read absent.json"),
        (["-e", r"caf\xe9"], "not UTF-8"),
        (["caf\udce9"], "The prompt is not UTF-8"),
        (["default", "phi3", "--reset"], "not both"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_is_fetched(refused, hub, arguments, expected):
    line = refused(*arguments)
    assert expected in line
    assert "\x1b" not in line
    assert not hub.requests


def test_version(cli):
    assert cli("--version").out == f"mlx-run {version('mlx-run')}\n"


def test_help_lists_every_command_and_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-Ximporttime", "-m", "mlx_run", "-h"], capture_output=True, text=True)
    assert [line.split()[0] for line in result.stdout.partition("Commands:\n")[2].splitlines()] == list(COMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"mlx", "numpy", "rich", "huggingface_hub", "pydantic", "starlette", "tokenizers", "jinja2"}


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == fresh_page(), "run `python tests/support/cli_reference.py`"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("mo", {"models"}),
        ("--no-t", {"--no-think"}),
        ("-m phi3", {"phi3", "phi3-small", "phi3.5-moe", "phi3:mini"}),
        ("inspect pub", {"pub/repo:Q8_0"}),
    ],
)
def test_completion(machine, line, expected):
    add_to_ollama(machine, "library/phi3/mini", b"x")
    write(machine / ".lmstudio/models/pub/repo/a-Q8_0.gguf")
    write(machine / ".lmstudio/models/pub/$(date)/a-Q8_0.gguf")
    asked = {
        "_MLX_RUN_COMPLETE": "complete_bash",
        "COMP_WORDS": f"mlx-run {line}",
        "COMP_CWORD": str(len(line.split())),
    }
    offered = subprocess.check_output([sys.executable, "-m", "mlx_run"], env=os.environ | asked, text=True)
    assert set(offered.split()) == expected
