"""The menu bar's server, as a child process.

It reads its settings from standard input and writes the page's address, or an error, to standard output. The system
closes its standard input when the launcher ends, however that happens, and then it ends too.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import replace

from mlx_run.app.console.output import progress_bar
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.errors import Error

GRACE_SECONDS = 5


def _end_with_launcher() -> None:
    while os.read(0, 1024):  # Not sys.stdin, whose lock would abort the interpreter's exit.
        pass
    os.kill(os.getpid(), signal.SIGTERM)  # An orderly end saves the reply that is being written.
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def _usable_port(settings: ServerSettings) -> int:
    """The page keeps its draft and choices by port, so the same one is best; but any will do."""
    try:
        socket.create_server((settings.host, settings.port)).close()
    except OSError:
        return 0
    return settings.port


def main() -> None:
    settings = ServerSettings(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_end_with_launcher, daemon=True).start()

    from mlx_run.app.server.serving import serve
    from mlx_run.app.system.signals import exiting_on_signals

    try:
        with exiting_on_signals(0), progress_bar(settings.model) as progress:
            settings = replace(settings, port=_usable_port(settings), role="menubar")
            serve(settings, lambda server: print(json.dumps({"address": server.page_url}), flush=True), progress)
    except Error as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
