"""A mixture of experts."""

from dataclasses import dataclass

import mlx.core as mx

from mlx_run.archs.layers.mlp import Mlp
from mlx_run.archs.ops.plain import SWIGLU, Ops
from mlx_run.archs.ops.specs import Activation, Branch, Norm, Routing
from mlx_run.quant.packed import Fused, Packed


@dataclass(frozen=True, eq=False)
class Experts:
    router: Packed
    routing: Routing
    gate_up: Fused
    down: Fused
    shared: Mlp | None = None
    """A shared expert that could not join the stack."""
    activation: Activation = SWIGLU
    biases: tuple[mx.array, mx.array] | None = None

    @property
    def idle_bytes(self) -> int:
        """Of the experts that one token does not use."""
        stacked, used = self.down[0].shape[0], self.routing.count + (self.routing.shared is not None)
        return sum(stack.nbytes for stack in (*self.gate_up, *self.down)) * (stacked - used) // stacked

    def __call__(self, ops: Ops, x: mx.array, routed_by: mx.array | None = None) -> Branch:
        logits = ops.exact_linear(x if routed_by is None else routed_by, self.router)
        chosen, weights = ops.route(logits, self.routing)
        apart = self.shared(ops, x).values if self.shared else None
        return Branch(ops.experts(x, self.gate_up, self.down, chosen, weights, self.activation, self.biases, apart))


@dataclass(frozen=True, eq=False)
class ExpertsBeside:
    """Experts beside a dense MLP. Each of the two has its own norms, and so has the router."""

    router_norm: Norm
    before: Norm
    experts: Experts
    after_dense: Norm
    after: Norm

    def __call__(self, ops: Ops, stream: mx.array, dense: mx.array, after_both: Norm) -> Branch:
        routed = self.experts(ops, ops.norm(stream, self.before), ops.norm(stream, self.router_norm))
        _, both = ops.add_norm(ops.norm(dense, self.after_dense), Branch(routed.values, norm=self.after), after_both)
        return Branch(both)
