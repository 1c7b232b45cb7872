"""Starts the server and the native panel as children, and opens the browser where there can be no panel."""

import html
import json
import queue
import subprocess
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import IO, Literal

from mlx_run.app.console.output import notice
from mlx_run.app.menubar import hotkey
from mlx_run.app.menubar.instance import only_instance
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.errors import Error
from mlx_run.home import home, write_whole

Event = Literal["launched again", "panel ended", "server ended"]


def module_command(module: str) -> list[str]:
    """-P keeps the current folder's files from standing in for modules."""
    return [sys.executable, "-P", "-m", module]


class Child:
    """A process that ends when its standard input does."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin and process.stdout
        self.process = process
        self.input: IO[bytes] = process.stdin
        self.output: IO[bytes] = process.stdout

    def tell(self, line: str) -> None:
        with suppress(BrokenPipeError):  # Its end is reported as an event.
            self.input.write(f"{line}\n".encode())


@contextmanager
def _child(module: str, first_line: str, events: "queue.SimpleQueue[Event]", ended: Event) -> Iterator[Child]:
    # In a group of its own, it does not get the terminal's Ctrl-C: the launcher does, and ends it in order.
    command = module_command(f"mlx_run.app.menubar.{module}")
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as process:

        def report_end() -> None:
            process.wait()
            events.put(ended)

        threading.Thread(target=report_end, daemon=True).start()
        child = Child(process)
        child.tell(first_line)
        yield child


def _page_address(server: Child) -> str:
    line = server.output.readline()
    report = json.loads(line) if line else {"error": "The server could not start. `mlx-run serve` shows why."}
    if "error" in report:
        raise Error(report["error"])
    return str(report["address"])


def _open_browser(address: str) -> None:
    """Any user can read a browser's command line, so that names a private file, which leads on to the address."""
    signpost, target = home().absolute() / "menubar" / "open.html", html.escape(address)
    page = f'<!doctype html><meta http-equiv="refresh" content="0; url={target}"><a href="{target}">Open mlx-run</a>'
    write_whole(signpost, page.encode())
    if not webbrowser.open(signpost.as_uri()):
        notice("No browser could be opened. Open the address above in one.")


def launch(settings: ServerSettings, *, native: bool) -> None:
    """Returns when the user quits."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    with ExitStack() as stack:
        if not stack.enter_context(only_instance(lambda: events.put("launched again"))):
            notice("mlx-run is already running, and now shows its chat. Quit it first to start it with other options.")
            return
        server = stack.enter_context(_child("server", json.dumps(asdict(settings)), events, "server ended"))
        address = _page_address(server)
        print(f"Chat: {address}", flush=True)  # Under some Pythons the icon never appears.
        panel = stack.enter_context(_child("native", address, events, "panel ended")) if native else None
        if panel:
            notice(f"The chat is in the menu bar, and {hotkey.NAME} shows it. Ctrl-C quits.")
        else:
            notice("The chat opens in the browser. Ctrl-C quits.")
            _open_browser(address)

        while (event := events.get()) != "server ended":
            if panel and event == "launched again":
                panel.tell("show")
                continue
            if panel and panel.process.returncode == 0:
                return
            if panel:
                notice("The menu-bar panel has failed, so the chat opens in the browser. Ctrl-C quits.")
                panel = None
            _open_browser(address)
        if status := server.process.returncode:
            raise Error(f"The server ended with status {status}, perhaps for lack of memory. Start it again.")
