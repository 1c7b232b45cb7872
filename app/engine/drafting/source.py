"""What a source of drafts does. Whatever it guesses, the reply's tokens are sampled from the model's own logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_run.app.engine.job import Job
from mlx_run.app.engine.prefixes import Reading
from mlx_run.app.engine.sampling import Mask

MAX_DRAFTED = 23


class Kind(NamedTuple):
    """Guesses of one kind hold about equally often: `chance`, until that has been measured."""

    name: str
    chance: float


@dataclass(eq=False)
class Draft:
    """Guesses at the tokens after a reply's last, which has not been fed yet."""

    job: Job
    reading: Reading
    outlook: Sequence[Kind]
    """The kind of each guess that may be made, as far as is known before any work."""
    guesses: list[int] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    least: int = 0
    """How many guesses to check whatever they cost."""
    length: int = 0
    """How many of the guesses the pass checks."""
    allowed: Sequence[Mask] = ()
    """Before the first guess, and after each."""


class Source(ABC):
    cost = 0.0
    """Of one guess, in plain passes, until that has been measured."""
    trusted_guesses = 0
    """So many cannot cost more than they give if they hold, so the clock has no say while they do."""

    @abstractmethod
    def outlook(self, job: Job) -> Sequence[Kind]: ...

    @abstractmethod
    def extend(self, drafts: Sequence[Draft]) -> None:
        """Add one guess or more to each."""

    def backlog(self, job: Job) -> int:
        """How many tokens it must read before it can guess."""
        return 0

    def catch_up(self, job: Job) -> None:  # noqa: B027
        """Read some of them."""

    @abstractmethod
    def release(self, job: Job) -> None: ...

    def forget(self) -> None:  # noqa: B027
        """Drop what it keeps of finished replies."""
