"""One menu bar for each user: the first launch holds a lock, and later ones ring its bell."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from mlx_run.home import home, make_private


@contextmanager
def only_instance(on_later_launch: Callable[[], None]) -> Iterator[bool]:
    """Gives whether this is the first launch; if not, the first has been told. A killed process's lock is free."""
    folder = make_private(home() / "menubar")
    with suppress(FileExistsError):
        os.mkfifo(folder / "bell", 0o600)
    bell = os.open(folder / "bell", os.O_RDWR)  # Opened for both, a pipe neither waits for its other end nor ends.
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        os.write(bell, b"!")
        os.close(bell)
        yield False
        return

    def listen() -> None:
        while os.read(bell, 1):
            on_later_launch()

    threading.Thread(target=listen, name="bell", daemon=True).start()
    try:
        yield True
    finally:
        lock.release()
