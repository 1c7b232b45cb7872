import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.float64 import assert_rounded, normal, wide

from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.specs import Routing

ROUTERS = {
    "phimoe": (16, Routing("sparsemixer", 2, jitter=0.01)),
    "glm": (64, Routing("sigmoid", 4, scale=1.8, bias=normal(64) / 4, shared=64)),
    "qwen3moe": (128, Routing("softmax", 8)),
    "unnormalised softmax": (60, Routing("softmax", 4, normalise=False)),
    "unnormalised sigmoid": (33, Routing("sigmoid", 3, normalise=False)),
    "few": (4, Routing("sigmoid", 4, bias=normal(4))),
}


def reference_row(logits, routing):
    shares = 1 / (1 + np.exp(-logits)) if routing.rule == "sigmoid" else np.exp(logits) / np.exp(logits).sum()
    merits = logits if routing.bias is None else shares + wide(routing.bias)
    chosen = list(np.argsort(-merits, kind="stable")[: routing.count])
    weights = shares[chosen] / (shares[chosen].sum() if routing.normalise else 1)
    if routing.rule == "sparsemixer":
        for turn, best in enumerate(logits[chosen]):
            rest = np.delete(logits, chosen[:turn])
            band = rest[best - rest <= 2 * routing.jitter * np.maximum(abs(rest), best)]
            weights[turn] = np.exp(best) / np.exp(band).sum()
    weights = list(weights * routing.scale)
    return (chosen, weights) if routing.shared is None else ([*chosen, routing.shared], [*weights, 1])


def check(ops, logits, routing):
    want_chosen, want_weights = zip(*(reference_row(row, routing) for row in wide(logits)), strict=True)
    chosen, weights = ops.route(logits, routing)
    assert chosen.dtype == mx.uint32
    np.testing.assert_array_equal(chosen, want_chosen)
    assert_rounded(weights, np.array(want_weights), ops.dtype, 1e-7)


@pytest.fixture
def exact_ops(no_fallback):
    return MetalOps(mx.float32)


@pytest.mark.parametrize("name", ROUTERS)
@given(tokens=st.integers(1, 6), spread=st.sampled_from([0.02, 1, 3]), centre=st.sampled_from([-2, 0, 2]))
def test_rules(exact_ops, name, tokens, spread, centre):
    experts, routing = ROUTERS[name]
    check(exact_ops, normal(tokens, experts) * spread + centre, routing)


@pytest.mark.parametrize("name", ["phimoe", "glm"])
def test_weights_have_the_activations_type(ops, name):
    experts, routing = ROUTERS[name]
    check(ops, normal(3, experts), routing)


@pytest.mark.parametrize("name", ROUTERS)
def test_ties_go_to_the_lower_index(exact_ops, name):
    experts, routing = ROUTERS[name]
    check(exact_ops, mx.stack([mx.zeros(experts), normal(experts).round()]), routing)


def test_sparsemixer_does_not_renormalise(exact_ops):
    logits = mx.array([[2, 1, 0.5, 0], [2, 1.98, 0.5, 0]])
    chosen, weights = exact_ops.route(logits, Routing("sparsemixer", 2, jitter=0.01))
    assert chosen.tolist() == [[0, 1], [0, 1]]
    np.testing.assert_allclose(weights, [[1, 1], [0.505, 1]], atol=1e-4)


@pytest.mark.parametrize("name", ROUTERS)
def test_logits_that_are_not_finite_still_choose_real_and_distinct_experts(exact_ops, name):
    experts, routing = ROUTERS[name]
    logits = normal(6, experts)
    for row, value in enumerate([mx.nan, mx.inf, -mx.inf]):
        logits[row] = logits[row + 3, experts - 2] = value
    chosen, weights = exact_ops.route(logits, routing)
    for row in chosen[:, : routing.count].tolist():
        assert len(set(row) & set(range(experts))) == routing.count
    assert np.isnan(wide(weights)[[0, 3], 0]).all()
