"""The real command on a pseudo-terminal, with a trained or a scripted model."""

import os
import select
import signal
import subprocess
import sys
import termios
import time
from itertools import pairwise

import pyte
import pytest
from support import slow_chat
from support.scripted import Script
from support.server import running_server
from support.slow_chat import ENDLESS
from support.tiny import write_tiny

from mlx_run.app.chat.store import History

PATIENCE = 90
COLUMNS, ROWS = 100, 200


class Terminal:
    def __init__(self, arguments):
        self.screen = pyte.Screen(COLUMNS, ROWS)
        self.screen.write_process_input = self.type
        self.output = pyte.ByteStream(self.screen)
        self.device, inner = os.openpty()
        termios.tcsetwinsize(inner, (ROWS, COLUMNS))
        command = [sys.executable, "-P", slow_chat.__file__, *map(str, arguments)]
        self.process = subprocess.Popen(
            command, stdin=inner, stdout=inner, stderr=inner, env=os.environ | {"TERM": "xterm"}
        )
        self.inner = inner
        self.rows, self.text = [""] * ROWS, ""

    def read(self):
        self.output.feed(os.read(self.device, 65536))
        while self.screen.dirty:
            row = self.screen.dirty.pop()
            self.rows[row] = "".join(self.screen.buffer[row][x].data for x in range(COLUMNS)).rstrip()
        self.text = "\n".join(self.rows).rstrip()

    def type(self, keys):
        os.write(self.device, keys.encode())

    def wait(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.text
            if select.select([self.device], [], [], 0.05)[0]:
                self.read()
            elif self.process.poll() is not None:
                assert condition(), self.text

    def see(self, text):
        self.wait(lambda: text in self.text)

    def ready(self):
        self.wait(lambda: self.text.endswith("\n>"))

    def ask(self, keys):
        self.ready()
        prompts = self.text.count("\n>")
        self.type(keys + "\r")
        self.wait(lambda: self.text.count("\n>") > prompts)

    def leave(self):
        self.ready()
        self.type("\x04")
        self.wait(lambda: self.process.poll() is not None)
        assert self.process.returncode == 0, self.text


@pytest.fixture
def start():
    terminals = []

    def start(*arguments):
        terminals.append(Terminal(arguments))
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.process.kill()
        os.close(terminal.device)
        os.close(terminal.inner)
        terminal.process.wait()


def test_a_chat_from_first_question_to_leaving(start, trained_folder):
    terminal = start("-m", trained_folder, "--temp", 0, "-c", 512)
    terminal.ask("\x1b[200~Answer in a word.\r\rWhat is the capital of France?\x1b[201~")
    assert "Paris" in terminal.text

    terminal.type(ENDLESS + "\r")
    terminal.see("8, 9")
    terminal.type("\x03")
    terminal.see("Stopped.")
    terminal.ask("/set max_tokens 4")
    terminal.ask("Thank\\\ryou")

    terminal.ask("x " * 600)
    assert "512" in terminal.text
    terminal.wait(lambda: terminal.text.count("x x") > 550)
    terminal.type("\x03")
    terminal.leave()
    terminal.see("--resume 1")
    assert termios.tcgetattr(terminal.device)[3] & termios.ECHO

    messages = History().get(1).messages
    questions, replies = [message.content for message in messages[::2]], messages[1::2]
    assert questions == ["Answer in a word.\n\nWhat is the capital of France?", ENDLESS, "Thank\nyou"]
    assert replies[1].finish_reason == "cancelled"
    for earlier, later in pairwise(replies):
        assert later.stats.cached_tokens >= earlier.stats.prompt_tokens + earlier.stats.reply_tokens - 2


def test_a_hang_up_in_mid_reply_and_a_second_window_lose_nothing(start, tmp_path, monkeypatch):
    monkeypatch.setenv(slow_chat.SCRIPT_FOLDER, str(tmp_path))
    first = start("chat", "-m", write_tiny(tmp_path / "tiny", max_position_embeddings=100_000), "--temp", 0)
    first.ask("What is the capital of France?")
    second = start("chat", "--continue")
    second.ready()
    assert "Paris" in second.text
    second.type("Half typed")
    first.type(ENDLESS + "\r")
    first.see("8, 9")
    first.process.send_signal(signal.SIGHUP)
    first.wait(lambda: first.process.poll() is not None)

    second.see("Cut off")
    assert "8, 9" in second.text
    second.wait(lambda: second.text.endswith("> Half typed"))
    second.type("\x03")
    second.ask("/set max_tokens 3")
    second.ask("/retry")
    second.type("/edit\r")
    second.see(f"> /edit {ENDLESS}")
    conversation = History().get(1)
    assert [message.finish_reason for message in conversation.children(3)] == ["interrupted", "length"]
    assert conversation.options == {"temperature": 0, "max_tokens": 3}


def test_a_chat_with_a_model_that_a_server_holds(start, tmp_path, monkeypatch):
    tiny, script = write_tiny(tmp_path / "tiny", max_position_embeddings=100_000), Script(monkeypatch, tmp_path)
    script.answer(
        lambda prompt: "Counting. " * 9000 if prompt.endswith("Count<|im_end|>\n<|im_start|>assistant\n") else "Served."
    )
    with running_server(tiny):
        terminal = start("chat", "-m", tiny)
        terminal.ready()
        terminal.type("Count\r")
        terminal.see("Counting.")
        terminal.type("\x03")
        terminal.see("Stopped.")
        terminal.ask("Hello")
        terminal.leave()
    stopped, whole = History().get(1).messages[1::2]
    assert (stopped.finish_reason, stopped.content[:9], whole.content) == ("cancelled", "Counting.", "Served.")
