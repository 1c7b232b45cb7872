"""Latent attention: the cache holds one compressed entry a token, from which every head's key and value follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_run.archs.layers.keys import Keys, spans
from mlx_run.archs.layers.layer import Parts
from mlx_run.archs.layers.mlp import Linear
from mlx_run.archs.layers.rope import Rotary
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, Branch, Norm, Rotation, Span
from mlx_run.quant.packed import Fused, Packed

# Heads are expanded in groups whose keys have at most this many numbers, so that memory does not grow with the prompt.
EXPANSION_LIMIT = 1 << 24


@dataclass(frozen=True, eq=False)
class LatentAttention:
    spec: AttentionSpec
    down: Fused
    """Gives the queries (in their low rank, if there is `query_up`), the latent, and the rotary key."""
    query_up: tuple[Norm, Fused] | None
    latent_norm: Norm
    key_up: Packed
    """[heads, latent, key size]"""
    value_up: Packed
    """[heads, value size, latent]"""
    output: Linear
    rotary: Rotary
    """For the queries, and for the entries."""

    @property
    def owner(self) -> "LatentAttention":
        return self

    def new_state(self, ops: Ops) -> Keys:
        return Keys(ops, self.spec)

    def project(self, ops: Ops, x: mx.array, rotations: Sequence[Rotation]) -> Parts:
        spec, plain = self.spec, self.key_up.shape[-1]
        down = ops.linear(x, self.down)
        queries, entries = down[:, : -spec.head_size], down[:, None, -spec.head_size :]
        if self.query_up:
            queries = ops.linear(ops.norm(queries, self.query_up[0]), self.query_up[1])
        queries = ops.rotate(queries.reshape(x.shape[0], spec.heads, -1), rotations[0], spec.heads)
        # Absorbed: the queries go into the latent's space and the result comes out of it, so the cache is used as is.
        absorbed = mx.concatenate([ops.per_head(queries[..., :plain], self.key_up), queries[..., plain:]], axis=-1)
        expands = ops.expands_latent_from and x.shape[0] >= ops.expands_latent_from
        return absorbed, ops.rotate(entries, rotations[1], 1, self.latent_norm), queries if expands else None

    def mix(self, ops: Ops, parts: Parts, segments: Sequence[Segment]) -> Parts:
        """Latents or values. Whichever form of the queries is not used is never evaluated."""
        (absorbed, entries, queries), held = parts, spans(self, segments)
        if queries is not None and len(held) == 1:
            return None, self._expanded(ops, queries, ops.store(entries, held[0]), held[0])
        return ops.attend(absorbed, held, self.spec, entries), None

    def finish(self, ops: Ops, mixed: Parts) -> Branch:
        latents, values = mixed
        if values is None:
            tokens = latents.shape[0]
            values = ops.per_head(latents.reshape(tokens, self.spec.heads, -1), self.value_up).reshape(tokens, -1)
        return self.output.branch(ops, values)

    def _expanded(self, ops: Ops, queries: mx.array, held: mx.array, span: Span) -> mx.array:
        """Ordinary attention on keys and values made for this pass: half the work for each pair of query and key."""
        size, positions = queries.shape[-1], held.shape[1]
        latents, rotary_keys = mx.contiguous(held[..., : self.spec.latent]), held[..., self.spec.latent :]
        group, outputs = max(1, EXPANSION_LIMIT // (positions * size)), []
        for first in range(0, self.spec.heads, group):
            heads = slice(first, first + group)
            plain_keys = ops.multiply(latents, self.key_up[heads], transpose=False)
            count = plain_keys.shape[0]
            keys = mx.concatenate([plain_keys, mx.broadcast_to(rotary_keys, (count, *rotary_keys.shape[1:]))], axis=-1)
            values = ops.multiply(latents, self.value_up[heads])
            spec = replace(self.spec, heads=count, kv_heads=count, head_size=size, latent=None)
            outputs.append(ops.attention(queries[:, heads], keys, values, span, spec))
        return mx.concatenate(outputs, axis=-1)
