"""Ending in order when the terminal closes or the process is told to go."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the stack, so that a reply is saved to its last word. nohup's choice stands."""

    def leave(number: int, _: object) -> None:
        for each in before:  # A closing terminal sends two, and the second would break off the saving.
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        for number, handler in before.items():
            signal.signal(number, handler if handler is signal.SIG_IGN else leave)
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
