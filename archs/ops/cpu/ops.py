"""`Ops` by compiled kernels. A decoding step evaluates no MLX graph, which would cost more than most kernels do."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_run.archs.ops.cpu import attention, few_queries, many_queries, rowwise
from mlx_run.archs.ops.cpu import routing as routers
from mlx_run.archs.ops.plain import SWIGLU, Ops
from mlx_run.archs.ops.specs import Activation, AttentionSpec, Branch, Norm, Rotation, Routing, Span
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

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        out, size = output(*x.shape), x.shape[-1]
        kernel = rowwise.add_norm(self.target, centred=norm.bias is not None)
        kernel(x.size // size, None, None, None, 0, x, norm.weight, norm.bias, norm.eps, out, size)
        return out

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        if branch.norm is not None or branch.gain is not None:
            return super().add_norm(stream, branch, norm)
        tokens, size = stream.shape
        summed, out = output(tokens, size), output(tokens, size)
        kernel = rowwise.add_norm(self.target, centred=norm.bias is not None)
        kernel(tokens, stream, *branch[:3], summed, norm.weight, norm.bias, norm.eps, out, size)
        return summed, out

    def mlp(self, x: mx.array, up: Fused, up_bias: mx.array | None, activation: Activation, down: Fused) -> mx.array:
        tokens, ups, downs = x.shape[0], self.operands(up), self.operands(down)
        out = output(tokens, width(downs))
        for rows, results in _in_pieces(x, out, HIDDEN_BYTES // (4 * width(ups))):
            hidden = self.product(rows, ups, self.scratch.take("hidden", rows.shape[0], width(ups)))
            self.product(self._activate(hidden, activation, up_bias), downs, results)
        return out

    def _activate(self, x: Array, activation: Activation, bias: mx.array | None) -> Array:
        if activation.kind not in ("swiglu", "gegelu", "gelu", "gelu_tanh"):
            return self.activate(mx.array(x), activation, bias)
        rows, size = x.shape
        out = self.scratch.take("active", rows, size if activation.kind.startswith("gelu") else size // 2)
        rowwise.activate(self.target, kind=activation.kind)(rows, x, size, bias, activation.limit, out, out.shape[1])
        return out

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        if rotation.gains is not None or (norm and len(norm.weight) != heads):
            return super().rotate(x, rotation, heads, norm)
        out, (tokens, all_heads, _) = output(*x.shape), x.shape
        normalising = (None, 0, 0) if norm is None else (norm.weight, norm.weight.shape[-1], norm.eps)
        kernel = rowwise.rotate(self.target, partners=host_bytes(rotation.partners).tobytes())
        kernel(tokens, x, rotation.cos, rotation.sin, *normalising, out, all_heads, heads)
        return out

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        if not routing.options <= {"normalise", "scale", "bias", "jitter", "shared"}:
            return super().route(logits, routing)
        (tokens, size), shared = logits.shape, -1 if routing.shared is None else routing.shared
        count = routing.count + (shared >= 0)
        chosen, weights = output(tokens, count, dtype=np.uint32), output(tokens, count)
        settings = (routing.bias, routing.count, routing.scale, routing.jitter, shared)
        kernel = routers.route(self.target, rule=routing.rule, normalise=routing.normalise)
        kernel(tokens, logits, size, *settings, np.empty((tokens, size), np.float32), chosen, weights)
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
        if biases or apart is not None:
            return super().experts(x, gate_up, down, chosen, weights, activation, biases, apart)
        (tokens, count), ups, downs = chosen.shape, self.operands(gate_up), self.operands(down)
        size = width(downs)
        hidden = self.product(x, ups, self.scratch.take("hidden", tokens * count, width(ups)), matrix_of=chosen)
        active = self._activate(hidden, activation, None)
        outputs = self.product(active, downs, self.scratch.take("hidden", tokens * count, size), matrix_of=chosen)
        out = output(tokens, size)
        rowwise.mix(self.target)(tokens, outputs, weights, count, out, size)
        return out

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
        if sinks is not None or not spec.options <= {"window", "sparsity", "latent"}:
            return super().attend(x, spans, spec, entries, sinks)
        (tokens, heads, size), row = x.shape, 0
        x_size, out_size = heads * size, spec.heads * (spec.latent or size)
        out = output(tokens, out_size)
        source, skip, stride = (x, spec.heads * size, x_size) if entries is None else (entries, 0, spec.slots * size)
        for span in spans:
            cache, count = span.cache, span.count
            capacity = cache.entries.shape[1]
            if not 0 <= span.start - cache.first <= capacity - count:
                raise IndexError("the cache has no room for this span")
            held = (cache.entries, capacity, cache.first, span.start, count)
            store, attend, tasks = _attention_kernels(self.target, spec, self.dtype, count)
            store(count, source, skip + row * stride, stride, *held)
            attend(tasks, x, row * x_size, x_size, out, row * out_size, out_size, *held)
            row += count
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
    together = queries if queries <= 2 else few_queries.MAX_TOGETHER
    return store, few_queries.attend(target, **settings, together=together), spec.kv_heads * ceil_div(queries, together)


def _in_pieces(x: mx.array, out: mx.array, most: int) -> Iterable[tuple[Array, Array]]:
    """Rows of both, about `most` at a time."""
    pieces = ceil_div(x.shape[0], max(most, MAX_TOKENS))
    if pieces == 1:
        return [(x, out)]
    return zip(np.array_split(np.asarray(x), pieces), np.array_split(np.asarray(out), pieces), strict=True)


def _best_first(costs: Any, count: int) -> Any:
    """The first `count` of a stable sort, without sorting the rest."""
    candidates = np.flatnonzero(~(costs > np.partition(costs, count - 1)[count - 1]))
    # NumPy's fast sort is not stable, so each key is a cost, as an integer of the same order, and then its index.
    bits = np.where(np.isnan(chosen := costs[candidates]), np.float32(np.nan), chosen + 0).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | candidates
    return np.sort(keys)[:count] & 0xFFFFFFFF
