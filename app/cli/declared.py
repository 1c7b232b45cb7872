"""Options and arguments, declared as for typer but without importing it. That takes longer than a first token."""

from typing import Any


class Option:
    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags, self.settings = flags, settings


class Argument(Option):
    pass
