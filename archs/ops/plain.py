"""The seam between blocks and devices, in plain MLX. `metal` and `cpu` override the cases that they name.

Tokens of all the sequences in a pass lie along the first axis. The residual stream is float32; other activations
have `activation_dtype`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops import attention, elementwise, recurrent
from mlx_run.archs.ops.replay import Piece, replayed
from mlx_run.archs.ops.routing import route
from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    Branch,
    Convolution,
    DeltaRule,
    Function,
    LayerCache,
    Norm,
    Rotation,
    Routing,
    Span,
)
from mlx_run.quant.packed import Fused
from mlx_run.quant.products import Products, as_row_matrices

SWIGLU = Activation("swiglu")
# Metal multiplies sorted rows by experts with one matrix kernel, from about this many rows.
SORT_FROM = 64
SORT_BLOCK = 64


class Ops(Products):
    expands_latent_from: int | None = 512
    """From this many tokens in a span, expanding a latent cache to keys and values costs less than it saves."""
    groups_exactly = False
    """Whether a token's results are the same, bit for bit, however tokens are grouped into passes."""

    def replayed(self, piece: Piece) -> Piece:
        """`piece`, made cheaper to call where graphs are built. It must be a pure function of arrays: see `replay`."""
        return replayed(piece) if elementwise.compiles() else piece

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        """Over the last axis, in float32."""
        return _wide_norm(x, norm).astype(self.activation_dtype)

    def add(self, stream: mx.array, branch: Branch) -> mx.array:
        """The stream [tokens, hidden] with the branch added."""
        values, bias, scale, norm, gain = branch
        if norm is not None:
            values, bias = _wide_norm(values if bias is None else values.astype(mx.float32) + bias, norm), None
        return elementwise.add_branch(stream, values, bias, scale, gain)

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        """The stream with the branch added, and its norm."""
        stream = self.add(stream, branch)
        return stream, self.norm(stream, norm)

    def gate(self, x: mx.array, source: mx.array, kind: Function = "sigmoid", start: int | None = None) -> mx.array:
        """x [tokens, n] times a function of n numbers of each token in `source`: from `start`, or else the last."""
        tokens, width = x.shape
        start = source.size // tokens - width if start is None else start
        y = elementwise.gated(source.reshape(tokens, -1)[:, start : start + width], x, None, None, kind)
        return mx.as_strided(y)  # one token's row would keep the source's stride, and a product would copy it for that

    def soft_cap(self, logits: mx.array, cap: float) -> mx.array:
        """`cap * tanh(logits / cap)`, in float32."""
        return elementwise.soft_cap(logits, cap)

    def activate(
        self, x: mx.array, activation: Activation, bias: mx.array | None = None, experts: mx.array | None = None
    ) -> mx.array:
        """With `experts`, one for each row, the bias has a row for each expert of the stack."""
        if bias is not None and experts is not None:
            bias = bias[experts].reshape(x.shape)
        return elementwise.activate(x, activation, bias)

    def mlp(self, x: mx.array, up: Fused, up_bias: mx.array | None, activation: Activation, down: Fused) -> mx.array:
        return self.linear(self.activate(self.linear(x, up), activation, up_bias), down)

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        """Rotate the first `heads` heads of x [tokens, any heads * size]; the others pass through.

        `norm` is an RMSNorm with a weight [h, n], applied first to the leading n numbers of the first h heads, which
        may be more than those that turn.
        """
        wide = x.reshape(len(x), -1, rotation.partners.size)
        if norm is not None:
            normed, width = norm.weight.shape
            wide = mx.array(wide, mx.float32)
            wide[:, :normed, :width] = mx.fast.rms_norm(wide[:, :normed, :width], None, norm.eps) * norm.weight
        (cos, sin, partners, gains), turning, passing = rotation, wide[:, :heads], wide[:, heads:]
        waves = (cos[:, None], sin[:, None], None if gains is None else gains[..., None])
        turned = elementwise.turn(turning, mx.take(turning, partners, axis=-1), *waves)
        return (mx.concatenate([turned, passing], axis=1) if passing.size else turned).astype(x.dtype).reshape(x.shape)

    def linear_rotated(
        self, x: mx.array, weights: Fused, bias: mx.array | None, rotation: Rotation, heads: int, norm: Norm | None
    ) -> mx.array:
        """`rotate` after `linear`, which a kernel can do without first joining the products or adding the bias."""
        return self.rotate(self.linear(x, weights, bias), rotation, heads, norm)

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        """From float32 logits [tokens, experts]: the chosen experts (uint32, best first) and their weights."""
        chosen, weights = route(logits, routing)
        return chosen, weights.astype(self.activation_dtype)

    def experts(
        self,
        x: mx.array,
        gate_up: Fused,
        down: Fused,
        chosen: mx.array,
        weights: mx.array,
        activation: Activation = SWIGLU,
        biases: tuple[mx.array, mx.array] | None = None,
        apart: mx.array | None = None,
    ) -> mx.array:
        """The weighted sum of each token's chosen experts. `biases` has a row for each expert, for both products.

        `apart` is the result of a shared expert outside the stack. It takes the weight that is left over, or else 1.
        """
        (tokens, count), (up_bias, down_bias) = chosen.shape, biases or (None, None)
        x, experts = as_row_matrices(x), chosen.flatten()
        if experts.size < SORT_FROM:
            hidden = self.gather(x, gate_up, _repeated_range(tokens, count), experts)
            hidden = self.activate(hidden, activation, up_bias, experts)
            outputs = self.gather(hidden, down, _repeated_range(experts.size, 1), experts)
        else:
            order = mx.argsort(experts)
            experts = experts[order]
            hidden = self.gather(x[order // count], gate_up, None, experts)
            hidden = self.activate(hidden, activation, up_bias, experts)
            outputs = self.gather(hidden, down, None, experts)[mx.argsort(order)]
        return self.mix(outputs, chosen, weights, down_bias, apart)

    def mix(
        self, outputs: mx.array, chosen: mx.array, weights: mx.array, biases: mx.array | None, apart: mx.array | None
    ) -> mx.array:
        """The last step of `experts`, on a row of `outputs` for each of `chosen`."""
        tokens, count = chosen.shape
        outputs, has_gate = outputs.reshape(tokens, count, -1), weights.shape[1] > count
        if biases is not None:
            outputs = outputs + biases[chosen]
        mixed = (weights[:, None, :count] @ outputs).squeeze(1)
        return mixed if apart is None else mixed + (apart * weights[:, count:] if has_gate else apart)

    def convolve(
        self, x: mx.array, histories: Sequence[mx.array], counts: Sequence[int], convolution: Convolution
    ) -> tuple[mx.array, list[mx.array]]:
        """[tokens, channels], and new histories. Each sequence has a count of tokens and its last inputs as history."""
        return _by_sequence(self.convolve_run, (x,), histories, counts, convolution)

    def convolve_run(self, x: mx.array, history: mx.array, convolution: Convolution) -> tuple[mx.array, mx.array]:
        """`convolve` for one sequence. The history [reach - 1, channels] has the activations' type."""
        return recurrent.convolve(x, history, convolution)

    def delta(
        self, u: mx.array, x: mx.array, states: Sequence[mx.array], counts: Sequence[int], rule: DeltaRule
    ) -> tuple[mx.array, list[mx.array]]:
        """[tokens, value heads * size], and new states. Rows of x are [q, k, v, z, b, a], and of u [q, k, v] convolved.

        A state's layout is the device's own. No state or history is ever changed in place, so keeping one is a
        snapshot.
        """
        return _by_sequence(self.delta_run, (u, x), states, counts, rule)

    def delta_run(self, u: mx.array, x: mx.array, state: mx.array, rule: DeltaRule) -> tuple[mx.array, mx.array]:
        """`delta` for one sequence."""
        return recurrent.delta(u, x, state, rule)

    def copy_entries(self, entries: mx.array, begin: int, end: int, capacity: int) -> mx.array:
        """A new cache array of the given capacity that starts with columns [begin, end) of the old one."""
        return mx.pad(entries[:, begin:end], [(0, 0), (0, capacity - (end - begin)), (0, 0)])

    def attend(
        self,
        x: mx.array,
        spans: Sequence[Span],
        spec: AttentionSpec,
        entries: mx.array | None = None,
        sinks: mx.array | None = None,
    ) -> mx.array:
        """Cache each token's entries and attend, giving [tokens, heads * value size].

        x [tokens, any heads * head size] holds queries and then entries, unless those come apart; the rest is ignored.
        `sinks` [heads], of the activations' type, are logits that join each softmax and have no value.
        """
        if spec.stores:
            size = spec.head_size
            source, first = (x, spec.heads * size) if entries is None else (entries, 0)
            stride = source.size // len(source)
            for span in spans:
                count, column = span.count, span.start - span.cache.first
                new = mx.as_strided(source, (spec.slots, count, size), (size, stride, 1), first)
                span.cache.entries[:, column : column + count] = new
                first += count * stride
        if len(x) == 1 and attention.fuses_one_query(spec):  # too little to be worth a recording
            return attention.attend_span(x, 0, spans[0], spec, sinks, self.softmax)
        places = [(span.cache.first, span.start, span.count) for span in spans]
        return self._attention_at(spec, *places)(x, sinks, *[span.cache.entries for span in spans])

    @cached_property
    def _attention_at(self) -> Callable[..., Callable[..., mx.array]]:
        """Positions change with each step, but its layers can share one recording."""

        def attend(
            spec: AttentionSpec, places: Any, x: mx.array, sinks: mx.array | None, *caches: mx.array
        ) -> mx.array:
            spans = [Span(LayerCache(each, first), *rest) for each, (first, *rest) in zip(caches, places, strict=True)]
            return self.attend_stored(x, spans, spec, sinks)

        return lru_cache(maxsize=4)(lambda spec, *places: self.replayed(partial(attend, spec, places)))

    def attend_stored(
        self, x: mx.array, spans: Sequence[Span], spec: AttentionSpec, sinks: mx.array | None
    ) -> mx.array:
        """`attend`, once the caches hold the pass's entries."""
        rows = zip(accumulate((span.count for span in spans), initial=0), spans, strict=False)
        return mx.concatenate([attention.attend_span(x, *each, spec, sinks, self.softmax) for each in rows])

    def store(self, entries: mx.array, span: Span) -> mx.array:
        """Write a span's entries [tokens, slots, size], and return all that the cache holds up to its end."""
        column = span.start - span.cache.first
        span.cache.entries[:, column : column + span.count] = entries.swapaxes(0, 1)
        return span.cache.entries[:, : column + span.count]

    def attention(
        self, queries: mx.array, keys: mx.array, values: mx.array, span: Span, spec: AttentionSpec
    ) -> mx.array:
        """A span's queries [tokens, heads, size] on keys and values [kv heads, positions held, size]."""
        batch = (queries.swapaxes(0, 1)[None], keys[None], values[None])
        return attention.attention(*batch, span.start + span.count, spec, None, self.softmax)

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

    def largest(self, x: mx.array, count: int) -> tuple[mx.array, mx.array]:
        """The `count` largest of each float32 row, best first, and their indices (uint32)."""
        rows, size = x.shape
        if size % SORT_BLOCK or size < 8 * count * SORT_BLOCK:
            indices = mx.argsort(-x, axis=-1)[:, :count]  # Metal's partition is a sort too
            return mx.take_along_axis(x, indices, axis=-1), indices
        # They lie in the blocks with the largest maximums, so only those are sorted.
        blocks = x.reshape(rows, -1, SORT_BLOCK)
        chosen = mx.sort(mx.argsort(-blocks.max(axis=-1), axis=-1)[:, :count], axis=-1)
        best, places = self.largest(mx.take_along_axis(blocks, chosen[..., None], axis=1).reshape(rows, -1), count)
        return best, mx.take_along_axis(chosen, places // SORT_BLOCK, axis=-1) * SORT_BLOCK + places % SORT_BLOCK


def _wide_norm(x: mx.array, norm: Norm) -> mx.array:
    if norm.bias is None:
        return mx.fast.rms_norm(x.astype(mx.float32), norm.weight, norm.eps)
    return mx.fast.layer_norm(x.astype(mx.float32), norm.weight, norm.bias, norm.eps)


def _by_sequence(
    run: Callable[..., tuple[mx.array, mx.array]],
    inputs: tuple[mx.array, ...],
    states: Sequence[mx.array],
    counts: Sequence[int],
    settings: object,
) -> tuple[mx.array, list[mx.array]]:
    if len(states) == 1:
        y, state = run(*inputs, states[0], settings)
        return y, [state]
    bounds = zip(pairwise(accumulate(counts, initial=0)), states, strict=True)
    results = [run(*(x[start:end] for x in inputs), state, settings) for (start, end), state in bounds]
    return mx.concatenate([y for y, _ in results]), [state for _, state in results]


@lru_cache(maxsize=4 * SORT_FROM)
def _repeated_range(count: int, repeats: int) -> mx.array:
    """Row indices from the host; left to itself, each gather would launch a kernel to count."""
    return mx.array(np.arange(count, dtype=np.uint32).repeat(repeats))
