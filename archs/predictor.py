"""A decoder that also runs its multi-token head.

The head's row j is made of the model's last state at position j and token j + 1. Passes only note those, and the
head catches up when it is asked for a draft, or when it is far behind.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import mlx.core as mx

from mlx_run.archs.decoder import Decoder, wanted_rows
from mlx_run.archs.layers.attention import Attention
from mlx_run.archs.layers.cache import LayerStates
from mlx_run.archs.layers.keys import Keys
from mlx_run.archs.layers.layer import DraftHead, Parts, normed
from mlx_run.archs.network import Cache, Predictor, Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, Rotation

MOST_BEHIND = 64


class _Rows(NamedTuple):
    start: int
    tokens: mx.array
    hidden: mx.array


class HeadKeys(Keys):
    """After a return to an earlier place one row may be stale, which can only make a draft worse."""

    def __init__(self, ops: Ops, spec: AttentionSpec) -> None:
        super().__init__(ops, spec)
        self.unread: list[_Rows] = []
        """Consecutive rows of the model's passes."""

    @property
    def noted(self) -> list[mx.array]:
        """What the last pass added or cut short. Left unevaluated, it would be of no use to any other thread."""
        return [array for rows in self.unread[-2:] for array in (rows.tokens, rows.hidden)]

    def arrays(self) -> object:
        return self.entries, *self.noted

    def reserve(self, start: int, count: int, expected: int) -> None:
        super().reserve(start, count, expected)
        mx.async_eval(self.entries)  # type: ignore[no-untyped-call]

    def copy(self, length: int) -> Self:
        twin = super().copy(length)
        twin.unread = self.before(length)
        return twin

    def before(self, position: int) -> list[_Rows]:
        kept = [rows for rows in self.unread if rows.start < position]
        if kept and (count := position - kept[-1].start) < len(kept[-1].tokens):
            kept[-1] = _Rows(kept[-1].start, kept[-1].tokens[:count], kept[-1].hidden[:count])
        return kept


@dataclass(eq=False)
class PredictingDecoder(Decoder):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._head = cast(DraftHead, self.draft_head)
        self._mixer = self._head.layer.mixer
        self._hidden = self._replayed(PredictingDecoder._hidden_piece)
        self._enter = self._replayed(PredictingDecoder._enter_piece)
        self._leave = self._replayed(PredictingDecoder._leave_piece)

    @property
    def predictor(self) -> Predictor:
        return self._predict

    def new_cache(self, length_class: int) -> LayerStates:
        cache = super().new_cache(length_class)
        cache.states[self._mixer] = HeadKeys(self.ops, cast(Attention, self._mixer).spec)
        return cache

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        last = self._loop(*self._embedded(tokens, segments), segments, None)
        assert last is not None
        hidden, row = self._hidden(*last), 0
        for segment in segments:
            own = slice(row, row + segment.count)
            self._note(segment, *((tokens[own], hidden[own]) if segments[1:] else (tokens, hidden)))
            row += segment.count
        if (rows := wanted_rows(segments)) == []:
            return None
        logits = self._logits_of(hidden if rows is None else hidden[mx.array(rows)])
        return cast(mx.array, mx.depends(logits, [x for each in segments for x in self._keys(each.cache).noted]))

    def _note(self, segment: Segment, tokens: mx.array, hidden: mx.array) -> None:
        keys = self._keys(segment.cache)
        unread = keys.before(segment.start)
        if unread and segment.start - unread[0].start >= MOST_BEHIND:
            self._catch_up(segment.cache, unread, tokens[:1])
            mx.async_eval(keys.entries)  # type: ignore[no-untyped-call]
            unread = []
        keys.unread = [*unread, _Rows(segment.start, tokens, hidden)]

    def _predict(
        self, cache: Cache, position: int, token: mx.array, hidden: mx.array | None = None
    ) -> tuple[mx.array, mx.array]:
        if hidden is not None:
            return self._leave(*self._mix(cache, position - 1, token, hidden))
        keys = self._keys(cache)
        if not (unread := keys.before(position)):  # no pass has come since the cache went back
            unread = [_Rows(position - 1, token, mx.zeros((1, self.embedding.shape[-1]), self.ops.activation_dtype))]
        keys.unread = [_Rows(position - 1, unread[-1].tokens[-1:], unread[-1].hidden[-1:])]
        logits, hidden = self._leave(*self._catch_up(cache, unread, token))
        return cast(mx.array, mx.depends(logits, keys.noted)), hidden

    def _catch_up(self, cache: Cache, unread: list[_Rows], token: mx.array) -> tuple[mx.array, Parts]:
        """Gives the last row, as `_leave` takes it."""
        starts, tokens, hidden = zip(*unread, strict=True)
        stream, mixed = self._mix(cache, starts[0], mx.concatenate([*tokens, token])[1:], mx.concatenate(list(hidden)))
        return stream[-1:], tuple(None if each is None else each[-1:] for each in mixed)

    def _mix(self, cache: Cache, start: int, tokens: mx.array, hidden: mx.array) -> tuple[mx.array, Parts]:
        segments, rotary = [Segment(cache, start, len(tokens), 1)], self._mixer.rotary
        stream, parts = self._enter(hidden, self.ops.lookup(self.embedding, tokens), rotary(segments) if rotary else ())
        return stream, self._mixer.mix(self.ops, parts, segments)

    def _keys(self, cache: Cache) -> HeadKeys:
        return cast(HeadKeys, cast(LayerStates, cache).states[self._mixer])

    def _hidden_piece(self, stream: mx.array, mixed: Parts, inputs: mx.array | None) -> mx.array:
        return normed(self.ops, *self.layers[-1].leave(self.ops, stream, mixed, inputs), self.norm)[1]

    def _enter_piece(
        self, hidden: mx.array, embedded: mx.array, rotations: Sequence[Rotation]
    ) -> tuple[mx.array, Parts]:
        ops, head = self.ops, self._head
        both = mx.concatenate([ops.norm(embedded, head.embedding_norm), ops.norm(hidden, head.hidden_norm)], axis=1)
        return head.layer.enter(ops, head.projection(ops, both).astype(mx.float32), None, rotations)

    def _leave_piece(self, stream: mx.array, mixed: Parts) -> tuple[mx.array, mx.array]:
        _, hidden = normed(self.ops, *self._head.layer.leave(self.ops, stream, mixed, None), self._head.norm)
        return self._logits_of(hidden), hidden
