import io
import os
import pty
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest
from support.hub import empty_machine, running_hub

from mlx_run.app.cli import run


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return empty_machine(monkeypatch, tmp_path)


@pytest.fixture
def hub(monkeypatch, machine):
    with running_hub(monkeypatch) as running:
        yield running


@pytest.fixture
def cli(capsys, monkeypatch, hub):
    """Runs a command line in this process, on a machine with no models."""

    def call(*arguments, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call


@pytest.fixture
def refused(cli):
    """The one line of a command line that must fail."""

    def call(*arguments, **keywords):
        result = cli(*arguments, **keywords)
        assert result.code in (1, 2)
        assert (result.out, result.err.count("\n")) == ("", 1)
        return result.err

    return call


@pytest.fixture
def on_terminal(hub):
    """What Python shows, given these arguments, on a real terminal."""

    def call(*arguments):
        ours, theirs = pty.openpty()
        shown = b""
        with subprocess.Popen([sys.executable, *arguments], stdin=theirs, stdout=theirs, stderr=theirs):
            os.close(theirs)
            with suppress(OSError):  # Linux's way to end a terminal's output
                while chunk := os.read(ours, 4096):
                    shown += chunk
        os.close(ours)
        return shown.decode().replace("\r\n", "\n")

    return call
