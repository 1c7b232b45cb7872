"""The process that `--keep` leaves behind. It has no port, and ends once it holds no model."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from mlx_run.app.remote.sockets import listen
from mlx_run.home import home

CHECK_SECONDS = 0.5


def start() -> Path:
    """Its socket, which can be spoken to at once."""
    listener, path = listen()
    command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(path)]
    # It holds none of the command's pipes, which a shell would wait for, nor its terminal or its folder.
    with listener, (home() / "keep.log").open("wb") as log:
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd="/",
            env=os.environ | {"MLX_RUN_HOME": str(home().absolute())},
            start_new_session=True,
        ).returncode = 0  # Nobody waits for it.
    return path


def main(descriptor: str, path: str) -> None:
    from mlx_run.app.server.commands import Commands
    from mlx_run.app.server.work.settings import KEEPER, ServerSettings
    from mlx_run.app.server.work.worker import Worker
    from mlx_run.app.system.signals import exiting_on_signals

    worker = Worker(ServerSettings(role=KEEPER, idle_seconds=CHECK_SECONDS))
    commands = Commands(worker)

    def end_when_empty() -> None:
        empty_checks = 0
        while empty_checks < 2:
            time.sleep(CHECK_SECONDS)
            empty_checks = 0 if commands.connections or worker.pool.loaded() else empty_checks + 1
        worker.stop()

    with exiting_on_signals(0), commands.answering(socket.socket(fileno=int(descriptor)), Path(path)):
        worker.run(threading.Thread(target=end_when_empty, daemon=True).start)
    worker.pool.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
