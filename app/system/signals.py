"""Ending in order when the terminal closes or the process is told to go."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exiting_on_signals(status: int | None = None) -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack, so that requests are told and replies are saved. nohup's choice stands."""

    def leave(number: int, _: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A closing terminal's second would break off the saving.
        sys.exit(128 + number if status is None else status)

    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        for number, handler in before.items():
            signal.signal(number, handler if handler is signal.SIG_IGN else leave)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
