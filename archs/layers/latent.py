"""Latent attention: the cache holds one compressed entry a token, from which every head's key and value follow."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from mlx_run.archs.layers.blocks import Linear, Rotations
from mlx_run.archs.layers.rope import Pairing
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import AttentionSpec, Norm, Span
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

    def __call__(self, ops: Ops, x: mx.array, spans: Sequence[Span], rotations: Rotations) -> mx.array:
        spec, tokens, (_, latent, plain) = self.spec, x.shape[0], self.key_up.shape
        rotary = spec.head_size - latent
        down = ops.linear(x, self.down)
        queries, entries = down[:, : -spec.head_size], down[:, None, -spec.head_size :]
        if self.query_up:
            queries = ops.linear(ops.norm(queries, self.query_up[0]), self.query_up[1])
        query_rotation = rotations(Pairing(plain + rotary, rotary // 2, first=plain, interleaved=True))
        entry_rotation = rotations(Pairing(spec.head_size, rotary // 2, first=latent, interleaved=True))
        queries = ops.rotate(queries.reshape(tokens, spec.heads, -1), query_rotation, spec.heads)
        entries = ops.rotate(entries, entry_rotation, 1, self.latent_norm)
        if len(spans) == 1 and ops.expands_latent_from and tokens >= ops.expands_latent_from:
            return self._expanded(ops, queries, ops.store(entries, spans[0]), spans[0])
        # Absorbed: the queries go into the latent's space and the result comes out of it, so the cache is used as is.
        absorbed = mx.concatenate([ops.per_head(queries[..., :plain], self.key_up), queries[..., plain:]], axis=-1)
        attended = ops.attend(absorbed, spans, spec, entries).reshape(tokens, spec.heads, latent)
        return ops.per_head(attended, self.value_up).reshape(tokens, -1)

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
