"""The text of the LLVM module that is being written. `values` and `control` add to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from mlx_run.quant.jit.target import Target


class Assembly:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        self.lines: list[str] = []
        self.entry = 0
        """The line at which the present function reserves its stack."""
        self._numbers = count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def __str__(self) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *self.declarations.values(), *self.lines])


_current: ContextVar[Assembly] = ContextVar("assembly")
current = _current.get


@contextmanager
def assembling(target: Target) -> Iterator[Assembly]:
    token = _current.set(Assembly(target))
    try:
        yield current()
    finally:
        _current.reset(token)


def target() -> Target:
    return current().target


def emit(line: str) -> None:
    current().lines.append(line)


def assign(expression: str) -> str:
    """Emit an instruction, and return the name of its result."""
    name = "%" + current().name()
    emit(f"{name} = {expression}")
    return name
