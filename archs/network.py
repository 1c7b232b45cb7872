"""What the generation engine needs of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx

from mlx_run.archs.ops.plain import Ops

MAX_DRAFT = 32
"""The most tokens that can be taken back from a recurrent or windowed state."""

Permit = Callable[[int], None]
"""Asked before so many more bytes are allocated; raises to refuse."""


class Cache(Protocol):
    """What a network remembers of one sequence. It does not know the tokens."""

    length_class: int
    rewinds: bool
    """Whether drafted tokens can be taken back."""

    @property
    def nbytes(self) -> int:
        """With its snapshots."""

    @property
    def snapshot_bytes(self) -> int:
        """The most that one snapshot costs: 0 if it needs none, or takes none."""

    @property
    def snapshots(self) -> list[int]:
        """Their positions, in order."""

    def resumes_at(self, position: int) -> int:
        """The latest position, up to this one, from which a pass may start."""

    def snapshot(self, position: int, permit: Permit) -> None:
        """Stay able to resume here, where the last pass ended or among its drafted tokens."""

    def forget(self, position: int) -> None:
        """Drop a snapshot."""

    def reserve(self, start: int, count: int, expected: int, permit: Permit) -> None:
        """Go to `start` and make room for a pass, in a sequence that is known to reach `expected` tokens.

        Snapshots past `start` are dropped.
        """

    def copy(self, length: int, permit: Permit) -> "Cache":
        """An independent cache that resumes at `length`, as this one must, and shares the snapshots up to there."""

    def arrays(self) -> Any:
        """What to evaluate to finish a pass that wanted no logits."""


@dataclass(slots=True)
class Segment:
    """One sequence's share of a pass: `count` tokens from position `start`, with logits for the last `wanted`.

    Whatever the cache held from `start` on is overwritten. The last `drafted` tokens may be taken back, by starting
    a later pass among them, until a pass brings a token that is not drafted.
    """

    cache: Cache
    start: int
    count: int
    wanted: int
    drafted: int = 0


class Predictor(Protocol):
    """A model's own multi-token head. Its keys lie in the model's cache, and each of the model's passes mends them."""

    def __call__(
        self, cache: Cache, position: int, token: mx.array, hidden: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        """Float32 logits [1, vocabulary] for what follows `token` [1], which is not fed yet and has room reserved.

        Also the `hidden` to give with the next position's token, to draft further.
        """


class Network(Protocol):
    ops: Ops
    vocab_size: int
    context_length: int

    @property
    def predictor(self) -> Predictor | None: ...

    def length_class(self, length: int) -> int:
        """LongRoPE turns every position differently in a long sequence, so a cache serves one class of lengths."""

    def new_cache(self, length_class: int) -> Cache: ...

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        """The wanted float32 logits [rows, vocabulary], if any, for the segments' tokens laid end to end."""
