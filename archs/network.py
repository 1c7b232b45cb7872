"""What the generation engine needs of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlx_run.archs.ops.plain import Ops

Permit = Callable[[int], None]
"""Asked before so many more bytes are allocated; raises to refuse."""


class Cache(Protocol):
    """What a network remembers of one sequence. It does not know the tokens."""

    regime: int
    rewinds: bool
    """Whether the tokens of the last pass can always be taken back."""

    @property
    def nbytes(self) -> int: ...

    def can_resume(self, position: int) -> bool:
        """Whether a pass may start at this position, which is not past the end."""

    def reserve(self, start: int, count: int, expected: int, permit: Permit) -> None:
        """Make room for a pass, in a sequence that is known to reach `expected` tokens."""

    def copy(self, length: int, permit: Permit) -> "Cache":
        """An independent cache that can resume at `length`."""

    def arrays(self) -> Any:
        """What to evaluate to finish a pass that wanted no logits."""


@dataclass(slots=True)
class Segment:
    """One sequence's share of a pass: `count` tokens from position `start`, with logits for the last `wanted`.

    Whatever the cache held from `start` on is overwritten.
    """

    cache: Cache
    start: int
    count: int
    wanted: int


class Network(Protocol):
    ops: Ops
    vocab_size: int
    context_length: int

    def regime(self, length: int) -> int:
        """A cache serves only sequences whose length is in its own regime."""

    def new_cache(self, regime: int) -> Cache: ...

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        """The wanted float32 logits [rows, vocabulary], if any, for the segments' tokens laid end to end."""
