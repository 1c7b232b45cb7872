"""The loop that every family shares: embed, each layer in turn, unembed."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import mlx.core as mx

from mlx_run.archs.layers.cache import LayerStates, States
from mlx_run.archs.layers.layer import DraftHead, Layer, Parts, normed
from mlx_run.archs.layers.layer_inputs import LayerInputs
from mlx_run.archs.layers.mlp import Linear
from mlx_run.archs.layers.rope import positions
from mlx_run.archs.network import Predictor, Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Branch, Norm, Rotation
from mlx_run.quant.packed import Packed

Result = TypeVar("Result")


@dataclass(eq=False)
class Decoder:
    ops: Ops
    vocab_size: int
    context_length: int
    embedding: Packed
    layers: Sequence[Layer]
    norm: Norm
    head: Linear
    position_table: Packed | None = None
    layer_inputs: LayerInputs | None = None
    logit_cap: float | None = None
    draft_head: DraftHead | None = None
    own: slice | None = None
    """The layers that this rank runs."""

    def __post_init__(self) -> None:
        self._own = own = self.layers[self.own or slice(None)]
        self._rotaries = list(dict.fromkeys(layer.mixer.rotary for layer in own))
        self._rotary_of = [self._rotaries.index(layer.mixer.rotary) for layer in own]
        self._last_writer = max(index for index, layer in enumerate(own) if layer.mixer.owner is layer.mixer)
        # All that lies between two mixings is one pure function.
        pairs = zip([None, *own], own, strict=False)
        self._pieces = [self._replayed(Decoder._piece, *pair) for pair in pairs]
        self._logits = self._replayed(Decoder._last_piece)

    def _replayed(self, method: Callable[..., Result], *first: Any) -> Callable[..., Result]:
        """With a weak reference, so that dropping the model frees its weights at once."""
        return self.ops.replayed(partial(method, weakref.proxy(self), *first))

    @property
    def predictor(self) -> Predictor | None:
        return None

    @property
    def idle_bytes(self) -> int:
        """What decoding one token does not read: the experts that it passes over, and the tables that it looks up."""
        untied = None if self.embedding.codes is self.head.weights[0].codes else self.embedding
        tables = [untied, self.position_table, self.layer_inputs and self.layer_inputs.table]
        return sum(layer.idle_bytes for layer in self.layers) + sum(table.nbytes for table in tables if table)

    def stage(self, layers: range) -> "Decoder":
        return replace(self, own=slice(layers.start, layers.stop))

    def length_class(self, length: int) -> int:
        return sum(length > limit for limit in self._limits)

    @cached_property
    def _limits(self) -> set[int]:
        rotaries = (layer.mixer.rotary for layer in self.layers)
        return {rotary.rope.limit for rotary in rotaries if rotary and rotary.rope.limit}

    @cached_property
    def _horizon(self) -> float:
        return min(layer.mixer.new_state(self.ops).horizon for layer in self.layers)

    def new_cache(self, length_class: int) -> LayerStates:
        states: States = {layer.mixer.owner: layer.mixer.owner.new_state(self.ops) for layer in self._own}
        return LayerStates(states, self._horizon, length_class)

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        last = self._loop(*self._embedded(tokens, segments), segments, wanted_rows(segments))
        return None if last is None else self._logits(*last)

    def embed(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array:
        """What goes from rank to rank: the stream, and beside it any inputs of the layers."""
        return _joined(*self._embedded(tokens, segments))

    def transform(self, joined: mx.array, segments: Sequence[Segment], rows: list[int] | None) -> mx.array | None:
        """This rank's layers, for the given rows (None: all), if there are any."""
        stream, inputs = joined, None
        if self.layer_inputs:
            stream, inputs = (mx.contiguous(part) for part in mx.split(joined, [self.embedding.shape[-1]], axis=1))
            inputs = inputs.astype(self.ops.activation_dtype)
        if (last := self._loop(stream, inputs, segments, rows)) is None:
            return None
        stream = self.ops.add(*self._own[-1].leave(self.ops, *last))
        return stream if self._own[-1] is self.layers[-1] else _joined(stream, inputs)

    def unembed(self, stream: mx.array, branch: Branch | None = None) -> mx.array:
        return self._logits_of(normed(self.ops, stream, branch, self.norm)[1])

    def _logits_of(self, hidden: mx.array) -> mx.array:
        logits = self.head(self.ops, hidden)
        return self.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits.astype(mx.float32)

    def _embedded(self, tokens: mx.array, segments: Sequence[Segment]) -> tuple[mx.array, mx.array | None]:
        stream = self.ops.lookup(self.embedding, tokens)
        if self.position_table:
            stream = stream + self.ops.lookup(self.position_table, mx.array(positions(segments), mx.uint32))
        return stream, self.layer_inputs(self.ops, stream, tokens) if self.layer_inputs else None

    def _loop(
        self, stream: mx.array, inputs: mx.array | None, segments: Sequence[Segment], rows: list[int] | None
    ) -> tuple[Any, ...] | None:
        """Up to the last mixing: what the last layer's `leave` takes."""
        for segment in segments:
            cast(LayerStates, segment.cache).advance(segment)
        ops, mixed = self.ops, cast(Parts, ())
        rotations = [rotary(segments) if rotary else () for rotary in self._rotaries]
        # No pass is queued before one with drafts, so the GPU starts on its first layers while the rest are built.
        starts_early = ops.lazy and any(segment.drafted for segment in segments)
        for index, layer in enumerate(self._own):
            stream, parts = self._pieces[index](stream, mixed, inputs, rotations[self._rotary_of[index]])
            mixed = layer.mixer.mix(ops, parts, segments)
            if starts_early and (index + 1).bit_count() == 1:
                mx.async_eval(mixed)  # type: ignore[no-untyped-call]
            if index == self._last_writer and rows == []:
                return None
        if rows is not None:  # from here on, no token affects another
            kept = mx.array(rows)
            stream, inputs = stream[kept], None if inputs is None else inputs[kept]
            mixed = tuple(None if each is None else each[kept] for each in mixed)
        return stream, mixed, inputs

    def _piece(
        self,
        previous: Layer | None,
        layer: Layer,
        stream: mx.array,
        mixed: Parts,
        inputs: mx.array | None,
        rotations: Sequence[Rotation],
    ) -> tuple[mx.array, Parts]:
        stream, branch = previous.leave(self.ops, stream, mixed, inputs) if previous else (stream, None)
        return layer.enter(self.ops, stream, branch, rotations)

    def _last_piece(self, stream: mx.array, mixed: Parts, inputs: mx.array | None) -> mx.array:
        return self.unembed(*self._own[-1].leave(self.ops, stream, mixed, inputs))


def _joined(stream: mx.array, inputs: mx.array | None) -> mx.array:
    return stream if inputs is None else mx.concatenate([stream, inputs], axis=1)


def wanted_rows(segments: Sequence[Segment]) -> list[int] | None:
    """The rows of a pass whose logits are wanted, or None for all."""
    rows: list[int] = []
    end = 0
    for segment in segments:
        end += segment.count
        rows += range(end - segment.wanted, end)
    return None if len(rows) == end else rows
