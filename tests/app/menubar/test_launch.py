"""The launcher with its real server, as processes. Only the panel is a stand-in."""

import plistlib
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx
import psutil
import pytest
from support.server import wait_until

from mlx_run.app.cli import run
from mlx_run.app.menubar import login

LAUNCHER = """
import sys, webbrowser
from mlx_run.app.cli import main, menubar
from mlx_run.app.menubar import launcher

panel, real = sys.argv.pop(1), launcher.module_command
menubar._is_mac = lambda: bool(panel)
launcher.module_command = lambda module: [sys.executable, "-c", panel] if module.endswith("native") else real(module)
webbrowser.open = lambda address: print("Browser:", address, flush=True) or True
main()
"""
ECHOING_PANEL = "import sys\nfor line in sys.stdin: print('Panel:', line.strip(), file=sys.stderr, flush=True)"


@pytest.fixture
def launch():
    processes = []

    def start(panel, *arguments):
        command = [sys.executable, "-c", LAUNCHER, panel, "menubar", "--port=0", *arguments]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def next_line(process, prefix):
    return next(line for line in process.stdout if line.startswith(prefix)).removeprefix(prefix).strip()


def browser_goes_to(process):
    """The browser is started with a private file, since its command line is no place for the secret."""
    opened = urlsplit(next_line(process, "Browser:"))
    assert (opened.scheme, opened.fragment) == ("file", "")
    signpost = Path(unquote(opened.path))
    assert signpost.parent.stat().st_mode & 0o077 == 0
    return re.search(r'url=([^"]+)', signpost.read_text())[1]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_second_launch_shows_the_first_and_a_kill_leaves_nothing(launch):
    first = launch(ECHOING_PANEL)
    address = next_line(first, "Chat:")
    assert next_line(first, "Panel:") == address
    assert "<title>mlx-run</title>" in httpx.get(address, trust_env=False).text

    second = launch(ECHOING_PANEL)
    assert "already running" in second.stdout.read()
    assert second.wait() == 0
    assert next_line(first, "Panel:") == "show"

    children = psutil.Process(first.pid).children()
    assert len(children) == 2
    assert not any(address.partition("=")[2] in " ".join(child.cmdline()) for child in children)
    first.kill()
    wait_until(lambda: all(map(has_ended, children)))

    quitting = launch("input()")
    assert "Browser" not in quitting.stdout.read()  # The output ends only once the server, which shares it, has.
    assert quitting.wait() == 0


def test_a_panel_that_dies_gives_way_to_the_browser(launch):
    launcher = launch("import os; os.kill(os.getpid(), 9)")
    assert next_line(launcher, "Chat:") == browser_goes_to(launcher)
    launcher.send_signal(signal.SIGINT)
    assert (launcher.stdout.read(), launcher.wait()) == ("", 130)


def test_other_systems_get_the_browser_and_a_taken_port_is_no_obstacle(launch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        launcher = launch("", f"--port={port}")
        assert urlsplit(browser_goes_to(launcher)).port != port
    [server] = psutil.Process(launcher.pid).children()
    server.kill()
    assert launcher.stdout.read().startswith("mlx-run: The server ended")
    assert launcher.wait() == 1


def test_a_server_that_cannot_start_says_why_once(launch, tmp_path):
    launcher = launch(ECHOING_PANEL, "-m", str(tmp_path / "absent.gguf"))
    [line] = launcher.stdout.read().splitlines()
    assert "absent.gguf" in line
    assert launcher.wait() == 1


def test_login_writes_and_removes_an_agent_that_runs(monkeypatch, tmp_path, home):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("mlx_run.app.cli.menubar._is_mac", lambda: True)
    monkeypatch.chdir(tmp_path)
    Path("a & <b>.gguf").touch()
    assert run(["menubar", "--login", "on", "-m", "./missing.gguf"]) == 1
    assert not login.agent_path().exists()

    assert run(["menubar", "--login", "on", "-m", "a & <b>.gguf", "-q", "4", "--force"]) == 0
    agent = plistlib.loads((tmp_path / "Library/LaunchAgents/org.mlx-run.menubar.plist").read_bytes())
    command = agent["ProgramArguments"]
    assert command[4:] == [f"--model={tmp_path}/a & <b>.gguf", "--quantize=4", "--port=8642", "--force"]
    assert agent["RunAtLoad"]
    assert agent["EnvironmentVariables"]["MLX_RUN_HOME"] == str(home)
    started = subprocess.run([*command, "--port=0"], env=agent["EnvironmentVariables"], cwd="/", capture_output=True)
    assert b"a & <b>.gguf is empty" in started.stderr

    for _ in range(2):
        assert run(["menubar", "--login", "off"]) == 0
        assert not login.agent_path().exists()


def test_login_is_refused_on_other_systems(monkeypatch, capsys):
    monkeypatch.setattr("mlx_run.app.cli.menubar._is_mac", lambda: False)
    assert run(["menubar", "--login", "on"]) == 1
    assert "needs macOS" in capsys.readouterr().err
