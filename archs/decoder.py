"""The forward pass that every family shares: embed, pre-norm layers, unembed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.archs.layers.blocks import Layer, Linear, Rotations
from mlx_run.archs.layers.cache import AttentionCache
from mlx_run.archs.layers.rope import Rope
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Branch, Norm, Span
from mlx_run.quant.packed import Packed


@dataclass(eq=False)
class Decoder:
    ops: Ops
    vocab_size: int
    context_length: int
    embedding: Packed
    positions: Rope | Packed
    """Rotary, or a learned table."""
    layers: Sequence[Layer]
    norm: Norm
    head: Linear
    branch_scale: float = 1.0

    def regime(self, length: int) -> int:
        return self.positions.regime(length) if isinstance(self.positions, Rope) else 0

    def new_cache(self, regime: int) -> AttentionCache:
        return AttentionCache(self.ops, [layer.attention.spec for layer in self.layers], regime)

    def __call__(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array | None:
        state = self.transform(self.embed(tokens, segments), segments, wanted_rows(segments))
        return None if state is None else self.unembed(*state)

    def embed(self, tokens: mx.array, segments: Sequence[Segment]) -> mx.array:
        stream = self.ops.lookup(self.embedding, tokens)
        if isinstance(self.positions, Packed):
            stream = stream + self.ops.lookup(self.positions, mx.array(_positions(segments), mx.uint32))
        return stream

    def transform(
        self, stream: mx.array, segments: Sequence[Segment], rows: list[int] | None
    ) -> tuple[mx.array, Branch] | None:
        """The stream and the last branch, still to be added, for the given rows (None: all), if there are any."""
        ops, rotations, scale = self.ops, self._rotations(segments), self.branch_scale
        caches = [cast(AttentionCache, segment.cache).layers for segment in segments]
        branch = None
        for index, layer in enumerate(self.layers):
            stream, x = self._add_norm(stream, branch, layer.attention_norm)
            spans = [Span(held[index], each.start, each.count) for held, each in zip(caches, segments, strict=True)]
            attended = layer.attention(ops, x, spans, rotations)
            if rows is not None and layer is self.layers[-1]:  # from here on, no token affects another
                if not rows:
                    return None
                stream, attended = stream[mx.array(rows)], attended[mx.array(rows)]
            output = layer.attention.output
            branch = Branch(ops.linear(attended, output.weights), output.bias, scale)
            stream, x = ops.add_norm(stream, branch, layer.mlp_norm)
            branch = layer.mlp(ops, x)
            if scale != 1:
                branch = Branch(branch.values, branch.bias, scale)
        assert branch is not None
        return stream, branch

    def unembed(self, stream: mx.array, branch: Branch | None = None) -> mx.array:
        _, x = self._add_norm(stream, branch, self.norm)
        return self.ops.linear(x, self.head.weights, self.head.bias).astype(mx.float32)

    def _add_norm(self, stream: mx.array, branch: Branch | None, norm: Norm) -> tuple[mx.array, mx.array]:
        return (stream, self.ops.norm(stream, norm)) if branch is None else self.ops.add_norm(stream, branch, norm)

    def _rotations(self, segments: Sequence[Segment]) -> Rotations:
        waves: tuple[NDArray[np.float64], ...] = ()
        if isinstance(self.positions, Rope):
            regimes = np.repeat([segment.cache.regime for segment in segments], [each.count for each in segments])
            waves = self.positions.waves(_positions(segments), regimes)
        return cache(lambda pairing: pairing.rotation(*waves))


def wanted_rows(segments: Sequence[Segment]) -> list[int] | None:
    """The rows of a pass whose logits are wanted, or None for all."""
    rows: list[int] = []
    end = 0
    for segment in segments:
        end += segment.count
        rows += range(end - segment.wanted, end)
    return None if len(rows) == end else rows


def _positions(segments: Sequence[Segment]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(segment.start, segment.start + segment.count) for segment in segments])
