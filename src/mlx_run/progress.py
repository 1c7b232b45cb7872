"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a stage ("Downloading", "Loading", "Reading the prompt", ...), the work done and the total."""


def silent(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""
