"""The seam between blocks and devices, in plain MLX. `archs.metal` and `archs.cpu` override what they do faster.

Tokens of all the sequences in a pass lie along the first axis. The residual stream is float32; other activations
have `activation_dtype`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops import elementwise, masks
from mlx_run.archs.ops.routing import route
from mlx_run.archs.ops.specs import Activation, AttentionSpec, Branch, Norm, Rotation, Routing, Span
from mlx_run.quant.packed import Fused
from mlx_run.quant.products import Products, as_row_matrices

SWIGLU = Activation("swiglu")
# Metal multiplies sorted rows by experts with one matrix kernel, from about this many rows.
SORT_FROM = 64
# Queries attend in groups with at most this many scores or mask entries, so that none is length x length.
SCORE_LIMIT = 1 << 25
# float16 scores are computed this much too small, and restored inside the softmax, in float32.
FLOAT16_HEADROOM = 1024


class Ops(Products):
    expands_latent_from: int | None = 512
    """From this many tokens in a span, expanding a latent cache to keys and values costs less than it saves."""

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        """Over the last axis, in float32."""
        wide = x.astype(mx.float32)
        if norm.bias is None:
            return mx.fast.rms_norm(wide, norm.weight, norm.eps).astype(self.activation_dtype)
        return mx.fast.layer_norm(wide, norm.weight, norm.bias, norm.eps).astype(self.activation_dtype)

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        """The stream [tokens, hidden] with the branch added, and its norm."""
        stream = elementwise.add_branch(stream, *branch)
        return stream, self.norm(stream, norm)

    def activate(self, x: mx.array, activation: Activation, bias: mx.array | None = None) -> mx.array:
        return elementwise.activate(x, activation, bias)

    def mlp(self, x: mx.array, up: Fused, up_bias: mx.array | None, activation: Activation, down: Fused) -> mx.array:
        return self.linear(self.activate(self.linear(x, up), activation, up_bias), down)

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        """Rotate the first `heads` heads of x [tokens, any heads, size]; the others pass through.

        `norm` is an RMSNorm with a weight [heads, n], applied first to the leading n numbers of each such head.
        """
        turning, passing = x[:, :heads], x[:, heads:]
        if norm is not None:
            width = norm.weight.shape[-1]
            normed = mx.fast.rms_norm(turning[..., :width].astype(mx.float32), None, norm.eps) * norm.weight
            turning = mx.concatenate([normed, turning[..., width:]], axis=-1) if width < x.shape[-1] else normed
        partners = mx.take(turning, rotation.partners, axis=-1)
        turned = elementwise.turn(turning, partners, rotation.cos[:, None], rotation.sin[:, None]).astype(x.dtype)
        return mx.concatenate([turned, passing], axis=1) if passing.size else turned

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        """From float32 logits [tokens, experts]: the chosen experts (uint32, best first) and their weights."""
        chosen, weights = route(logits, routing)
        return chosen, weights.astype(self.activation_dtype)

    def experts(self, x: mx.array, gate_up: Fused, down: Fused, chosen: mx.array, weights: mx.array) -> mx.array:
        """The weighted sum of each token's chosen SwiGLU experts."""
        tokens, count = chosen.shape
        x, experts = as_row_matrices(x), chosen.flatten()
        if experts.size < SORT_FROM:
            hidden = self.activate(self.gather(x, gate_up, _repeated_range(tokens, count), experts), SWIGLU)
            outputs = self.gather(hidden, down, _repeated_range(experts.size, 1), experts)
        else:
            order = mx.argsort(experts)
            experts = experts[order]
            hidden = self.activate(self.gather(x[order // count], gate_up, None, experts), SWIGLU)
            outputs = self.gather(hidden, down, None, experts)[mx.argsort(order)]
        return (weights[:, None] @ outputs.reshape(tokens, count, -1)).squeeze(1)

    def copy_entries(self, entries: mx.array, begin: int, end: int, capacity: int) -> mx.array:
        """A new cache array of the given capacity that starts with columns [begin, end) of the old one."""
        return mx.pad(entries[:, begin:end], [(0, 0), (0, capacity - (end - begin)), (0, 0)])

    def attend(
        self, x: mx.array, spans: Sequence[Span], spec: AttentionSpec, entries: mx.array | None = None
    ) -> mx.array:
        """Cache each token's entries and attend, giving [tokens, heads * value size].

        x [tokens, heads + slots, head size] holds queries and then entries, unless those come apart.
        """
        if entries is None:
            x, entries = x[:, : spec.heads], x[:, spec.heads :]
        outputs = []
        for span, rows in _with_rows(spans):
            held = self.store(entries[rows], span)
            keys, values = (held, held[..., : spec.latent]) if spec.latent else mx.split(held, 2)
            outputs.append(self.attention(x[rows], keys, values, span, spec))
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def store(self, entries: mx.array, span: Span) -> mx.array:
        """Write a span's entries [tokens, slots, size], and return all that the cache holds up to its end."""
        column = span.start - span.cache.first
        span.cache.entries[:, column : column + span.count] = entries.swapaxes(0, 1)
        return span.cache.entries[:, : column + span.count]

    def attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, span: Span, spec: AttentionSpec
    ) -> mx.array:
        """A span's queries [tokens, heads, size] on keys and values [kv heads, positions held, size]."""
        first, last = span.cache.first, span.start + span.count
        plain = masks.is_plain_causal(spec, first, last)
        unlimited = plain and _metal_fuses(spec, span.count, values) and mx.default_device() == mx.gpu
        group = span.count if unlimited else max(1, SCORE_LIMIT // (spec.heads * keys.shape[1]))
        outputs = []
        for start in range(span.start, last, group):
            end = min(start + group, last)
            first_key = max(first, start + 1 - spec.window) if spec.window else first
            seen = slice(first_key - first, end - first)
            mask = None if masks.is_plain_causal(spec, first_key, end) else masks.visible(spec, first_key, start, end)
            kernel = self._fused_attention if _metal_fuses(spec, end - start, values) else self._unfused_attention
            part = queries[start - span.start : end - span.start].swapaxes(0, 1)
            output = kernel(part, keys[:, seen], values[:, seen], spec.scale, mask)
            outputs.append(output.swapaxes(0, 1).reshape(end - start, -1))
        return outputs[0] if len(outputs) == 1 else mx.concatenate(outputs)

    def softmax(self, scores: mx.array, scale: float, mask: mx.array | None = None, causal: bool = False) -> mx.array:
        """Softmax of `scores * scale` [..., queries, keys], in float32, with zeros for a row that sees nothing.

        `mask` is boolean, shaped like trailing axes of the scores. If `causal`, the last query is at the last key.
        """
        queries, keys = scores.shape[-2:]
        wide = scores.astype(mx.float32)
        if mask is not None:
            wide = mx.where(mask, wide, -mx.inf)
        if causal and queries > 1:
            wide = mx.where(mx.tri(queries, keys, keys - queries, mx.bool_), wide, -mx.inf)
        # Subtracting before scaling keeps scores near the type's limit finite.
        best = mx.maximum(wide.max(axis=-1, keepdims=True), mx.finfo(mx.float32).min)
        powers = mx.exp((wide - best) * scale)
        return (powers / mx.maximum(powers.sum(axis=-1, keepdims=True), 1)).astype(scores.dtype)

    def _fused_attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | None
    ) -> mx.array:
        batch = (queries[None], keys[None], values[None])
        output = mx.fast.scaled_dot_product_attention(*batch, scale=scale, mask="causal" if mask is None else mask)
        return output.squeeze(0)  # an integer index would launch a gather

    def _unfused_attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: float, mask: mx.array | None
    ) -> mx.array:
        heads, count, size = queries.shape
        kv_heads, length, _ = keys.shape
        if queries.dtype == mx.float16:
            queries, scale = queries / FLOAT16_HEADROOM, scale * FLOAT16_HEADROOM
        # Heads that share a key become rows of one product, which reads the cache once.
        scores = (queries.reshape(kv_heads, -1, size) @ keys.swapaxes(1, 2)).reshape(heads, count, length)
        shares = self.softmax(scores, scale, mask, causal=mask is None)
        return (shares.reshape(kv_heads, -1, length) @ values).reshape(heads, count, -1)

    def largest(self, x: mx.array, count: int) -> tuple[mx.array, mx.array]:
        """The `count` largest of each float32 row, best first, and their indices (uint32)."""
        indices = mx.argsort(-x, axis=-1)[:, :count]  # Metal's partition is a sort too
        return mx.take_along_axis(x, indices, axis=-1), indices


def _metal_fuses(spec: AttentionSpec, queries: int, values: mx.array) -> bool:
    """Whether `mx.fast.scaled_dot_product_attention` is one Metal kernel for this shape."""
    if values.shape[-1] != spec.head_size:
        return False
    if queries <= 8:
        return spec.head_size in (64, 96, 128, 256) and queries * spec.heads <= 32 * spec.kv_heads
    return spec.head_size in (64, 72, 80, 96, 128)


def _with_rows(spans: Sequence[Span]) -> Iterator[tuple[Span, slice]]:
    row = 0
    for span in spans:
        yield span, slice(row, row + span.count)
        row += span.count


@lru_cache(maxsize=4 * SORT_FROM)
def _repeated_range(count: int, repeats: int) -> mx.array:
    """Row indices from the host; left to itself, each gather would launch a kernel to count."""
    return mx.array(np.arange(count, dtype=np.uint32).repeat(repeats))
