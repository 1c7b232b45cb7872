"""`Ops` by compiled kernels. A decoding step evaluates no MLX graph, which would cost more than most kernels do."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, cast

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops.cpu import attention, few_queries, many_queries, recurrent, rowwise
from mlx_run.archs.ops.cpu import routing as routers
from mlx_run.archs.ops.plain import SWIGLU, Ops
from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    Branch,
    Convolution,
    DeltaRule,
    Function,
    Norm,
    Rotation,
    Routing,
    Span,
)
from mlx_run.quant.cpu.layout import NUMBER_TYPES
from mlx_run.quant.cpu.memory import output
from mlx_run.quant.cpu.plans import Array
from mlx_run.quant.cpu.products import CpuProducts, width
from mlx_run.quant.cpu.tiled import MAX_TOKENS
from mlx_run.quant.jit.launcher import Launch
from mlx_run.quant.jit.target import Target
from mlx_run.quant.jit.vectors import ceil_div
from mlx_run.quant.packed import Fused, host_bytes

# Larger arrays would leave the processor's cache.
HIDDEN_BYTES = 12 << 20


class CpuOps(CpuProducts, Ops):
    expands_latent_from = None
    groups_exactly = True

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        out, size = output(*x.shape), x.shape[-1]
        kernel = rowwise.add_norm(self.target, centred=norm.bias is not None)
        kernel(x.size // size, None, None, None, 0, None, 0, None, x, norm.weight, norm.bias, norm.eps, out, size)
        return out

    def add(self, stream: mx.array, branch: Branch) -> mx.array:
        if (added := _branch_arguments(*branch)) is None:
            return super().add(stream, branch)
        tokens, size = stream.shape
        summed = output(tokens, size)
        rowwise.add_norm(self.target, centred=False)(tokens, stream, *added, summed, None, None, 0, None, size)
        return summed

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        if (added := _branch_arguments(*branch)) is None:
            return super().add_norm(stream, branch, norm)
        tokens, size = stream.shape
        summed, out = output(tokens, size), output(tokens, size)
        kernel = rowwise.add_norm(self.target, centred=norm.bias is not None)
        kernel(tokens, stream, *added, summed, norm.weight, norm.bias, norm.eps, out, size)
        return summed, out

    def gate(self, x: mx.array, source: mx.array, kind: Function = "sigmoid", start: int | None = None) -> mx.array:
        if kind not in rowwise.FUNCTIONS:
            return super().gate(x, source, kind, start)
        tokens, size = x.shape
        out, stride = output(tokens, size), source.size // tokens
        start = stride - size if start is None else start
        rowwise.gate(self.target, kind=kind)(tokens, x, size, source, stride, start, out)
        return out

    def soft_cap(self, logits: mx.array, cap: float) -> mx.array:
        out, size = output(*logits.shape), logits.shape[-1]
        rowwise.soft_cap(self.target)(logits.size // size, logits, size, cap, out)
        return out

    def mlp(self, x: mx.array, up: Fused, up_bias: mx.array | None, activation: Activation, down: Fused) -> mx.array:
        tokens, ups, downs = x.shape[0], self.operands(up), self.operands(down)
        out = output(tokens, width(downs))
        for rows, results in _in_pieces(x, out, HIDDEN_BYTES // (4 * width(ups))):
            hidden = self.product(rows, ups, self.scratch.take("hidden", rows.shape[0], width(ups)))
            self.product(self._activate(hidden, activation, up_bias), downs, results)
        return out

    def _activate(
        self, x: Array, activation: Activation, bias: mx.array | None, experts: mx.array | None = None
    ) -> Array:
        (rows, size), kind = x.shape, activation.kind
        if kind not in rowwise.GATES and kind not in rowwise.FUNCTIONS:
            return self.activate(mx.array(x), activation, bias, experts)
        out = self.scratch.take("active", rows, size // 2 if kind in rowwise.GATES else size)
        rowwise.activate(self.target, kind=kind)(rows, x, size, bias, experts, activation.limit, out)
        return out

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        out, (cos, sin, partners, gains) = output(*x.shape), rotation
        normalising = (None, 0, 0, 0) if norm is None else (norm.weight, *norm.weight.shape, norm.eps)
        kernel = rowwise.rotate(self.target, partners=bytes(memoryview(cast(Any, partners))))
        kernel(len(x), x, cos, sin, gains, *normalising, out, x.size // cos.size, heads)
        return out

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        if routing.rule not in routers.RULES or not routing.options <= routers.OPTIONS:
            return super().route(logits, routing)
        tokens, size, (count, columns) = len(logits), logits.shape[1] - routing.gates_shared, routing.columns
        chosen, weights = output(tokens, count, dtype=np.uint32), output(tokens, columns)
        arrays = (routing.logit_bias, routing.bias, routing.expert_scales)
        scratch = np.empty((tokens, 2, size), np.float32)
        kernel = routers.route(
            self.target,
            rule=routing.rule,
            normalise=routing.normalise,
            shared=routing.shared,
            gates_shared=routing.gates_shared,
        )
        kernel(tokens, logits, size, *arrays, routing.count, routing.scale, routing.jitter, scratch, chosen, weights)
        return chosen, weights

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
        (tokens, count), ups, downs = chosen.shape, self.operands(gate_up), self.operands(down)
        size, (up_bias, down_bias) = width(downs), biases or (None, None)
        hidden = self.product(x, ups, self.scratch.take("hidden", tokens * count, width(ups)), matrix_of=chosen)
        active = self._activate(hidden, activation, up_bias, chosen)
        outputs = self.product(active, downs, self.scratch.take("hidden", tokens * count, size), matrix_of=chosen)
        out = output(tokens, size)
        rowwise.mix(self.target)(tokens, outputs, chosen, count, weights, weights.shape[1], down_bias, apart, out, size)
        return out

    def convolve(
        self, x: mx.array, histories: Sequence[mx.array], counts: Sequence[int], convolution: Convolution
    ) -> tuple[mx.array, list[mx.array]]:
        if convolution.kind not in recurrent.CONVOLUTIONS:
            return super().convolve(x, histories, counts, convolution)
        (channels, reach), (tokens, stride) = convolution.taps.shape, x.shape
        out, new = output(tokens, channels), [output(reach - 1, channels) for _ in histories]
        kernel = recurrent.convolve(self.target, kind=convolution.kind, reach=reach)
        for (rows, results), count, old, after in zip(_cut(counts, x, out), counts, histories, new, strict=True):
            kernel(count + reach - 1, rows, stride, count, old, results, after, convolution.taps, channels)
        return out, new

    def delta(
        self, u: mx.array, x: mx.array, states: Sequence[mx.array], counts: Sequence[int], rule: DeltaRule
    ) -> tuple[mx.array, list[mx.array]]:
        if rule.norm.bias is not None:
            return super().delta(u, x, states, counts, rule)
        heads, size, (tokens, stride) = rule.value_heads, rule.size, x.shape
        out, new = output(tokens, heads * size), [output(heads, size, size) for _ in states]
        kernel = recurrent.delta(self.target, key_heads=rule.key_heads, heads=heads, size=size, tiled=rule.tiled)
        learned = (rule.rates, rule.step_bias, rule.norm.weight, rule.norm.eps)
        for (*inputs, results), count, old, after in zip(_cut(counts, u, x, out), counts, states, new, strict=True):
            kernel(heads, *inputs, stride, count, old, results, after, *learned)
        return out, new

    def copy_entries(self, entries: mx.array, begin: int, end: int, capacity: int) -> mx.array:
        slots, old_capacity, size = entries.shape
        new = self.allocate((slots, capacity, size), entries.dtype)
        kept = host_bytes(entries).reshape(slots, old_capacity, -1)[:, begin:end]
        host_bytes(new).reshape(slots, capacity, -1)[:, : end - begin] = kept
        return new

    def attend(
        self,
        x: mx.array,
        spans: Sequence[Span],
        spec: AttentionSpec,
        entries: mx.array | None = None,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if not spec.options <= attention.OPTIONS:
            return super().attend(x, spans, spec, entries, sinks)
        tokens, size, row = len(x), spec.head_size, 0
        x_size, out_size = x.size // tokens, spec.heads * (spec.latent or size)
        out = output(tokens, out_size)
        new = (x, spec.heads * size, x_size) if entries is None else (entries, 0, spec.slots * size)
        tables: dict[int, array[int]] = {}  # the spans of equal length share their launches
        for span in spans:
            cache, count = span.cache, span.count
            capacity = cache.entries.shape[1]
            if not 0 <= span.start - cache.first <= capacity - count:
                raise IndexError("the cache has no room for this span")
            address = ctypes.addressof(ctypes.c_char.from_buffer(cast(Any, cache.entries)))
            tables.setdefault(count, array("q")).extend((address, capacity, cache.first, span.start, row))
            row += count
        for count, table in tables.items():
            store, attend, tasks = _attention_kernels(self.target, spec, self.dtype, count)
            sequences = len(table) // attention.SPAN_WORDS
            if spec.stores:
                store(sequences * count, *new, table, count)
            attend(sequences * tasks, x, 0, x_size, sinks, out, 0, out_size, table, count)
        return out

    def largest(self, x: mx.array, count: int) -> tuple[mx.array, mx.array]:
        rows = np.asarray(x)
        indices = np.stack([_best_first(-row, min(count, len(row))) for row in rows])
        return mx.array(np.take_along_axis(rows, indices, axis=1)), mx.array(indices.astype(np.uint32))


@lru_cache(maxsize=256)
def _attention_kernels(target: Target, spec: AttentionSpec, dtype: mx.Dtype, tokens: int) -> tuple[Launch, Launch, int]:
    """The kernel that stores a span's entries, the one that attends, and its number of tasks."""
    settings, tile = {"spec": spec, "number": NUMBER_TYPES[dtype]}, many_queries.VECTORS * target.lanes
    store, queries = attention.store(target, **settings), tokens * spec.heads // spec.kv_heads
    if tokens > tile // 2:
        return store, many_queries.attend(target, **settings), spec.heads * ceil_div(tokens, tile)
    together = min(queries, few_queries.MAX_TOGETHER)
    return store, few_queries.attend(target, **settings, together=together), spec.kv_heads * ceil_div(queries, together)


def _branch_arguments(
    values: mx.array, bias: mx.array | None, scale: float, norm: Norm | None, gain: mx.array | None
) -> tuple[Any, ...] | None:
    """None for a branch that the kernel does not take."""
    if norm is None:
        return values, bias, scale, None, 0, gain
    return (values, bias, scale, norm.weight, norm.eps, gain) if norm.bias is None else None


def _cut(counts: Sequence[int], *arrays: mx.array) -> Iterable[Sequence[Array]]:
    """Each sequence's rows of the arrays."""
    if len(counts) == 1:
        return [arrays]
    views = [np.asarray(each) for each in arrays]
    return ([view[start:end] for view in views] for start, end in pairwise(accumulate(counts, initial=0)))


def _in_pieces(x: mx.array, out: mx.array, most: int) -> Iterable[tuple[Array, Array]]:
    """Rows of both, about `most` at a time."""
    pieces = ceil_div(x.shape[0], max(most, MAX_TOKENS))
    if pieces == 1:
        return [(x, out)]
    return zip(np.array_split(np.asarray(x), pieces), np.array_split(np.asarray(out), pieces), strict=True)


def _best_first(costs: Any, count: int) -> Any:
    """The first `count` of a stable sort, without sorting the rest."""
    # The least of each column bounds the answer nearly as well as all would, and takes a pass of vector minimums.
    width = 8 * max(count, 64)
    least = np.fmin.reduce(costs[: len(costs) // width * width].reshape(-1, width)) if len(costs) > width else costs
    candidates = np.flatnonzero(~(costs > np.partition(least, count - 1)[count - 1]))
    # NumPy's fast sort is not stable, so each key is a cost, as an integer of the same order, and then its index.
    bits = np.where(np.isnan(chosen := costs[candidates]), np.float32(np.nan), chosen + 0).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | candidates
    return np.sort(keys)[:count] & 0xFFFFFFFF
