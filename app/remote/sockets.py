"""The sockets on which the user's servers hear the user's commands. Each message is one line of JSON."""

import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from typing import Any

from mlx_run.app.library.files import children, code_stamp
from mlx_run.home import home, make_private

Json = dict[str, Any]

PATIENCE_SECONDS = 2.0
"""A server that is silent for so long, as after Ctrl-Z, is passed over."""


def folder() -> Path:
    return home().absolute() / "running"


@cache
def build() -> str:
    """Two processes give the same replies only if this is the same."""
    return f"{Path(__file__).resolve()} {code_stamp()} {os.environ.get('MLX_RUN_KERNELS', '')}"


def encoded(message: Json) -> bytes:
    return json.dumps(message, default=os.fspath).encode() + b"\n"


def listen() -> tuple[socket.socket, Path]:
    """A new socket and its file, which the caller removes."""
    _check_private(make_private(folder()))
    for path in children(folder()):
        with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
            try:
                _connect(probe, path)
            except ConnectionRefusedError:  # its server was killed
                path.unlink()
    listener, path = socket.socket(socket.AF_UNIX), folder() / os.urandom(4).hex()
    with chdir(path.parent):
        listener.bind(path.name)
    listener.listen()
    return listener, path


class Link:
    """A connection to one server. Whatever goes wrong with it is an OSError."""

    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._lines = self._socket.makefile("rb")
        try:
            _connect(self._socket, path)
        except OSError:
            self.close()
            raise

    def ask(self, message: Json, *, patient: bool = False) -> Json:
        self._socket.settimeout(None if patient else PATIENCE_SECONDS)
        self._socket.sendall(encoded(message))
        return self.receive()

    def receive(self) -> Json:
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise ConnectionResetError
        message: Json = json.loads(line)
        return message

    def fall_silent(self) -> None:
        """The server then stops its work, and says how far it got. One that does not is soon heard no more."""
        self._shut(socket.SHUT_WR)
        deadline = threading.Timer(PATIENCE_SECONDS, self._shut, [socket.SHUT_RD])
        deadline.daemon = True
        deadline.start()

    def close(self) -> None:
        self._lines.close()
        self._socket.close()

    def _shut(self, direction: int) -> None:
        with suppress(OSError):
            self._socket.shutdown(direction)


def ask_all(message: Json) -> Iterator[tuple[Link, Json]]:
    """The answer of each server that gives one. The caller closes the links."""
    for path in children(folder()):
        link = None
        try:
            link = Link(path)
            answer = link.ask(message)
        except OSError:
            if link:
                link.close()
        else:
            yield link, answer


def _connect(connection: socket.socket, path: Path) -> None:
    _check_private(path.parent)
    connection.settimeout(PATIENCE_SECONDS)
    with chdir(path.parent):  # A socket's whole path may have only 103 bytes on a Mac.
        connection.connect(path.name)


def _check_private(path: Path) -> None:
    """Nobody else can have put a socket in such a folder, or can reach one there."""
    status = path.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(0, "Other users can enter it", str(path))
