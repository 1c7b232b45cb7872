"""Reading what the user types."""

import asyncio
import signal
import sys
import termios
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app, run_in_terminal
from prompt_toolkit.completion import Completer
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from mlx_run.app.terminal.transcript import PROMPT

_INPUT_FLAGS, _LOCAL_FLAGS = 0, 3
_NEWS_SECONDS = 1.0


class Keyboard:
    def __init__(self, completer: Completer, earlier: Sequence[str]) -> None:
        """`earlier` is what the up arrow recalls, oldest first."""
        self._session: PromptSession[str] = PromptSession(
            [("bold", PROMPT)],
            multiline=True,
            prompt_continuation=" " * len(PROMPT),
            history=InMemoryHistory(earlier),
            completer=completer,
            # Only for commands: the menu's rows are reserved for as long as this holds.
            complete_while_typing=Condition(lambda: self._session.default_buffer.text.startswith("/")),
            key_bindings=_key_bindings(),
            enable_suspend=True,
        )

    def read(self, draft: str, has_news: Callable[[], bool], tell_news: Callable[[], None]) -> str:
        """Raises EOFError at Ctrl-D and KeyboardInterrupt at Ctrl-C. Meanwhile, news is told above the prompt."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(_NEWS_SECONDS)
                if has_news():
                    await run_in_terminal(tell_news)

        def start_watching() -> None:
            self._session.app.create_background_task(watch())

        try:
            return self._session.prompt(default=draft, pre_run=start_watching)
        finally:
            _silence()  # again, since a shell resets the terminal at Ctrl-Z
            self._mark_pastes(True)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep what is typed or pasted during a reply for the next prompt, unaltered and unechoed."""
        before = termios.tcgetattr(sys.stdin)
        _silence()
        try:
            yield
        finally:
            self._mark_pastes(False)
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)

    def _mark_pastes(self, on: bool) -> None:
        output = self._session.output
        (output.enable_bracketed_paste if on else output.disable_bracketed_paste)()
        output.flush()


@contextmanager
def on_interrupt(action: Callable[[], None]) -> Iterator[None]:
    """Have Ctrl-C call `action`, where an exception would break off the engine in the middle of a step."""
    before = signal.signal(signal.SIGINT, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _silence() -> None:
    quiet = termios.tcgetattr(sys.stdin)
    quiet[_INPUT_FLAGS] &= ~termios.ICRNL
    quiet[_LOCAL_FLAGS] &= ~(termios.ECHO | termios.ICANON)
    quiet[_LOCAL_FLAGS] |= termios.NOFLSH  # or Ctrl-C would discard a frame that is half written
    termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)


def _key_bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.text_before_cursor.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif buffer.text.strip():
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    @keys.add("c-j", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c", filter=~is_searching & Condition(_has_text))
    def clear(event: KeyPressEvent) -> None:
        event.current_buffer.reset(append_to_history=True)

    return keys


def _has_text() -> bool:
    return bool(get_app().current_buffer.text)
