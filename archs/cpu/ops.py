"""`Ops` by compiled kernels. A decoding step evaluates no MLX graph, which would cost more than most kernels do."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_run.archs.cpu import attention, rowwise
from mlx_run.archs.cpu import routing as routers
from mlx_run.archs.ops import SWIGLU, Ops
from mlx_run.archs.specs import Activation, AttentionSpec, Branch, Norm, Rotation, Routing, Span
from mlx_run.quant.cpu.layout import NUMBER_TYPES
from mlx_run.quant.cpu.memory import output
from mlx_run.quant.cpu.plans import Array
from mlx_run.quant.cpu.products import CpuProducts, width
from mlx_run.quant.packed import Fused, host_bytes


class CpuOps(CpuProducts, Ops):
    expands_latent_from = None

    def norm(self, x: mx.array, norm: Norm) -> mx.array:
        out, size = output(*x.shape), x.shape[-1]
        kernel = rowwise.add_norm(self.target, centred=norm.bias is not None)
        kernel(x.size // size, None, None, None, 0, x, norm.weight, norm.bias, norm.eps, out, size)
        return out

    def add_norm(self, stream: mx.array, branch: Branch, norm: Norm) -> tuple[mx.array, mx.array]:
        tokens, size = stream.shape
        summed, out = output(tokens, size), output(tokens, size)
        kernel = rowwise.add_norm(self.target, centred=norm.bias is not None)
        kernel(tokens, stream, *branch, summed, norm.weight, norm.bias, norm.eps, out, size)
        return summed, out

    def mlp(self, x: mx.array, up: Fused, up_bias: mx.array | None, activation: Activation, down: Fused) -> mx.array:
        tokens, ups, downs = x.shape[0], self.operands(up), self.operands(down)
        hidden = self.product(x, ups, np.empty((tokens, width(ups)), np.float32))
        return self.product(self._activate(hidden, activation, up_bias), downs, output(tokens, width(downs)))

    def _activate(self, x: Array, activation: Activation, bias: mx.array | None) -> Array:
        rows, size = x.shape
        out = np.empty((rows, size if activation.kind.startswith("gelu") else size // 2), np.float32)
        rowwise.activate(self.target, kind=activation.kind)(rows, x, size, bias, activation.limit, out, out.shape[1])
        return out

    def rotate(self, x: mx.array, rotation: Rotation, heads: int, norm: Norm | None = None) -> mx.array:
        out, (tokens, all_heads, _) = output(*x.shape), x.shape
        normalising = (None, 0, 0) if norm is None else (norm.weight, norm.weight.shape[-1], norm.eps)
        kernel = rowwise.rotate(self.target, partners=bytes(memoryview(rotation.partners)))
        kernel(tokens, x, rotation.cos, rotation.sin, *normalising, out, all_heads, heads)
        return out

    def route(self, logits: mx.array, routing: Routing) -> tuple[mx.array, mx.array]:
        (tokens, size), shared = logits.shape, -1 if routing.shared is None else routing.shared
        count = routing.count + (shared >= 0)
        chosen, weights = output(tokens, count, dtype=np.uint32), output(tokens, count)
        settings = (routing.bias, routing.count, routing.scale, routing.jitter, shared)
        kernel = routers.route(self.target, rule=routing.rule, normalise=routing.normalise)
        kernel(tokens, logits, size, *settings, np.empty((tokens, size), np.float32), chosen, weights)
        return chosen, weights

    def experts(self, x: mx.array, gate_up: Fused, down: Fused, chosen: mx.array, weights: mx.array) -> mx.array:
        (tokens, count), ups, downs = chosen.shape, self.operands(gate_up), self.operands(down)
        size = width(downs)
        hidden = self.product(x, ups, np.empty((tokens * count, width(ups)), np.float32), matrix_of=chosen)
        hidden = self._activate(hidden, SWIGLU, None)
        outputs = self.product(hidden, downs, np.empty((tokens * count, size), np.float32), matrix_of=chosen)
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
        self, x: mx.array, spans: Sequence[Span], spec: AttentionSpec, entries: mx.array | None = None
    ) -> mx.array:
        (tokens, held, size), target, number = x.shape, self.target, NUMBER_TYPES[self.dtype]
        out, row = output(tokens, spec.heads * (spec.latent or size)), 0
        source, stride, offset = (
            (x, held * size, spec.heads * size) if entries is None else (entries, spec.slots * size, 0)
        )
        for span in spans:
            cache, first, count = span.cache.entries, span.cache.first, span.count
            capacity, column = cache.shape[1], span.start - first
            if not 0 <= column <= capacity - count:
                raise IndexError("the cache has no room for this span")
            attention.store(target, number=number)(
                count, source, stride, offset + row * stride, spec.slots, size, cache, capacity, column
            )
            tile, queries = attention.QUERY_VECTORS * target.lanes, count * spec.heads // spec.kv_heads
            if count > tile // 2:
                kernel, tasks = attention.attend_many(target, spec=spec, number=number), spec.heads * -(-count // tile)
            else:
                together = queries if queries < 3 else 4
                kernel = attention.attend_few(target, spec=spec, number=number, together=together)
                tasks = spec.kv_heads * -(-queries // together)
            kernel(tasks, x, held * size, out, row, count, cache, capacity, first, span.start)
            row += count
        return out

    def largest(self, x: mx.array, count: int) -> tuple[mx.array, mx.array]:
        rows = np.asarray(x)
        indices = np.stack([_best_first(-row, min(count, len(row))) for row in rows])
        return mx.array(np.take_along_axis(rows, indices, axis=1)), mx.array(indices.astype(np.uint32))


def _best_first(costs: Any, count: int) -> Any:
    """The first `count` of a stable sort, without sorting the rest."""
    candidates = np.flatnonzero(~(costs > np.partition(costs, count - 1)[count - 1]))
    return candidates[np.argsort(costs[candidates], kind="stable")[:count]]
