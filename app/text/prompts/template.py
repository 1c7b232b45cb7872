"""Renders chat templates, within limits.

A template is a stranger's program. Jinja's sandbox keeps it from files and code, but not from `"a" * 10**12` or a loop
without end, and Python cannot interrupt a thread inside such a call. So one child process (renderer.py) runs them all.
"""

import atexit
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mlx_run.app.text.control import BREAK
from mlx_run.app.text.reasons import one_line
from mlx_run.errors import Error, InputError, ModelFileError

MAX_TEMPLATE_CHARACTERS = 200_000

_WATCH_SECONDS = 0.005
_REMEDY = "Use another copy of the model, or give it a raw prompt (--raw)."


class TemplateRefusedError(InputError):
    """The template called raise_exception."""


class TemplateFailedError(ModelFileError):
    """The template broke down on these variables, within its limits."""


class Limits(NamedTuple):
    seconds: float
    memory: int
    characters: int

    @classmethod
    def for_request(cls, size: int) -> "Limits":
        """They grow with the conversation, so that its length alone never breaks one."""
        return cls(0.8 + size / 500_000, 128_000_000 + 32 * size, 250_000 + 4 * size)


class _Renderer:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", str(Path(__file__).with_name("renderer.py"))],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        return self._process

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def ask(self, request: bytes, limits: Limits) -> tuple[str, str]:
        outcome, text = "ended", "its process ended"
        try:
            with suppress(BrokenPipeError):
                outcome, text = self._exchange(self.start(), request, limits)
        finally:
            if outcome not in ("text", "refused", "failed"):  # it may be in mid-answer, or bloated
                self.stop()
        return outcome, text

    @staticmethod
    def _exchange(process: subprocess.Popen[bytes], request: bytes, limits: Limits) -> tuple[str, str]:
        assert process.stdin and process.stdout
        process.stdin.write(b"%s\n%s\n" % (json.dumps(limits).encode(), request))
        process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(process.stdout, selectors.EVENT_READ)
            while not selector.select(_WATCH_SECONDS):
                if _resident_bytes(process.pid) > limits.memory:
                    return "memory", ""
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            status = process.wait()
            return ("time", "") if status == -signal.SIGPROF else ("ended", f"its process ended with status {status}")
        outcome, text = json.loads(line)
        return outcome, text


def _resident_bytes(pid: int) -> int:
    import psutil

    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:  # it has just ended
        return 0


_renderer = _Renderer()
atexit.register(_renderer.stop)
os.register_at_fork(after_in_child=_renderer.__init__)  # type: ignore[misc]


def start_renderer() -> None:
    """Lets the child start while the weights load."""
    with _renderer.lock:
        _renderer.start()


def render(source: str, variables: dict[str, Any]) -> str:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise ModelFileError(
            f"The model's chat template is over {MAX_TEMPLATE_CHARACTERS:,} characters long. {_REMEDY}"
        )
    request = json.dumps([source, variables]).encode()
    limits = Limits.for_request(len(request) - len(source))
    with _renderer.lock:
        outcome, text = _renderer.ask(request, limits)
    if outcome != "text":
        raise _error(outcome, text, limits)
    return text


def _error(outcome: str, reason: str, limits: Limits) -> Error:
    reason = one_line(reason.replace(BREAK, ""))
    if outcome == "refused":
        return TemplateRefusedError(
            f"The model's chat template refuses these messages: {reason}. Change them, or use --raw."
        )
    cause = {
        "time": f"did not end within {limits.seconds:.1f} s",
        "memory": f"needs more than {limits.memory / 1e6:.0f} MB of memory",
        "length": f"wrote more than {limits.characters:,} characters",
    }.get(outcome, f"failed: {reason}")
    return (TemplateFailedError if outcome == "failed" else ModelFileError)(
        f"The model's chat template {cause}. {_REMEDY}"
    )
