"""Each operation against its twin in plain MLX."""

from dataclasses import replace
from itertools import pairwise, product

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.cpu import TARGETS, normal, on_targets, random_weight, wide

from mlx_run.archs.layers.rope import Pairing
from mlx_run.archs.ops.cpu.ops import CpuOps
from mlx_run.archs.ops.elementwise import FUNCTIONS
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import (
    Activation,
    AttentionSpec,
    BlockSparsity,
    Branch,
    Convolution,
    DeltaRule,
    LayerCache,
    Norm,
    Routing,
    Span,
)
from mlx_run.quant.forms import DENSE, Affine

PLAIN = Ops(mx.float32)


def assert_alike(got, want, tolerance=2e-5):
    assert got.shape == want.shape and got.dtype == want.dtype
    np.testing.assert_allclose(wide(got), wide(want), rtol=tolerance, atol=tolerance)


def assert_twins(target, name, *arguments):
    got, want = (getattr(ops, name)(*arguments) for ops in (CpuOps(mx.float32, target), PLAIN))
    for pair in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
        assert_alike(*pair)


@on_targets
@given(tokens=st.integers(1, 4), size=st.integers(3, 100), centred=st.booleans(), biased=st.booleans())
def test_norms(target, tokens, size, centred, biased):
    norm, stream = Norm(normal(0, size), normal(1, size) if centred else None, 1e-5), normal(2, tokens, size) + 3
    assert_twins(target, "norm", stream, norm)
    branch = Branch(normal(3, tokens, size), normal(4, size) if biased else None, 0.22)
    for each in (branch, branch._replace(norm=norm, gain=normal(5, 1))):
        assert_twins(target, "add_norm", stream, each, norm)
        assert_twins(target, "add", stream, each)


@pytest.mark.parametrize("kind", ["sigmoid", "gelu_tanh", "squared_relu"])
def test_gate_and_soft_cap(kind):
    for start in (None, 3):
        assert_twins(TARGETS["host"], "gate", normal(0, 3, 21), normal(1, 3, 50), kind, start)
    assert_twins(TARGETS["host"], "soft_cap", normal(0, 3, 21) ** 5 * 100, 30.0)


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        *product(TARGETS, ["swiglu", "gegelu", "gelu", "gelu_tanh"]),
        *product(["host"], ["geglu", "gegelu_halves", "squared_relu"]),
    ],
)
@settings(max_examples=8)
@given(tokens=st.integers(1, 4), hidden=st.integers(1, 50), biased=st.booleans(), gain=st.sampled_from([1, 4]))
def test_mlp(target, kind, tokens, hidden, biased, gain):
    rows = hidden if kind in FUNCTIONS else 2 * hidden
    (up, _), (down, _) = random_weight(0, DENSE, mx.float32, rows, 24), random_weight(1, DENSE, mx.float32, 24, hidden)
    bias = normal(2, rows) if biased else None
    assert_twins(TARGETS[target], "mlp", normal(3, tokens, 24) * gain, (up,), bias, Activation(kind, 1.5), (down,))


def test_a_large_mlp_is_taken_in_pieces(monkeypatch):
    monkeypatch.setattr("mlx_run.archs.ops.cpu.ops.HIDDEN_BYTES", 1)
    (up, _), (down, _) = random_weight(0, DENSE, mx.float32, 8, 24), random_weight(1, DENSE, mx.float32, 1400, 4)
    assert_twins(TARGETS["host"], "mlp", normal(3, 401, 24), (up,), None, Activation("swiglu"), (down,))


@on_targets
@pytest.mark.parametrize("pairing", [Pairing(64, 32), Pairing(24, 9), Pairing(40, 4, 32, True)], ids=str)
@pytest.mark.parametrize("normed", [0, 20, None])
def test_rotate(target, pairing, normed):
    angles = wide(normal(0, 3, pairing.pairs))
    norm = None if normed is None else Norm(normal(1, 5, normed or pairing.head_size), None, 1e-6)
    rotation = pairing.rotation(*pairing.waves(np.cos(angles), np.sin(angles)))
    assert_twins(target, "rotate", normal(2, 3, 6, pairing.head_size), rotation, 4, norm)
    assert_twins(
        target, "rotate", normal(2, 3, 6 * pairing.head_size), rotation._replace(gains=normal(3, 3, 4)), 4, norm
    )


@on_targets
@pytest.mark.parametrize("rule", ["softmax", "sigmoid", "sparsemixer"])
@given(size=st.integers(4, 70), count=st.integers(1, 4), normalise=st.booleans(), shared=st.booleans())
def test_route(target, rule, size, count, normalise, shared):
    bias = normal(0, size) if rule == "sigmoid" else None
    routing = Routing(rule, count, normalise, 1.8, bias, 0.1, 70 if shared else None)
    logits = normal(size, 6, size)
    logits[0] = mx.round(logits[0]) + 0.5  # ties
    assert_twins(target, "route", logits, routing)
    if target == TARGETS["host"] and normalise:
        routing = replace(routing, logit_bias=normal(1, size), expert_scales=normal(2, size), gates_shared=True)
        assert_twins(target, "route", normal(size, 6, size + 1), routing)


@pytest.mark.parametrize("rule", ["softmax", "sigmoid", "sparsemixer"])
def test_nan_logits_choose_real_experts_and_spoil_the_weights(rule):
    chosen, weights = CpuOps(mx.float32).route(mx.full((1, 8), mx.nan), Routing(rule, 2))
    assert chosen.max().item() < 8 and mx.isnan(weights).any()


@settings(max_examples=10)
@given(tokens=st.integers(1, 30), count=st.integers(1, 3))
@example(tokens=300, count=3)
def test_experts(tokens, count):
    gate, up = (random_weight(0, form, mx.float32, 4, 32, 64)[0] for form in (Affine(4, 32), DENSE))
    down, _ = random_weight(1, Affine(8, 32), mx.float32, 4, 64, 32)
    chosen, weights = PLAIN.route(normal(2, tokens, 4), Routing("softmax", count))
    assert_twins(TARGETS["host"], "experts", normal(3, tokens, 64), (gate, up), (down,), chosen, weights)
    for kind, gated in (("gegelu_halves", True), ("geglu", False)):
        routed = PLAIN.route(normal(2, tokens, 4 + gated), Routing("softmax", count, gates_shared=gated))
        more = Activation(kind, 1.5), (normal(4, 4, 64), normal(5, 4, 64)), normal(6, tokens, 64)
        assert_twins(TARGETS["host"], "experts", normal(3, tokens, 64), (gate, up), (down,), *routed, *more)


@on_targets
@pytest.mark.parametrize(("kind", "reach"), [("silu", 4), ("gated", 3)])
def test_convolve(target, kind, reach):
    histories, convolution = [normal(i, reach - 1, 37) for i in range(3)], Convolution(normal(3, 37, reach), kind)
    arguments = normal(4, 9, 111), histories, [1, 6, 2], convolution
    (got, after), (want, wanted) = (ops.convolve(*arguments) for ops in (CpuOps(mx.float32, target), PLAIN))
    assert_alike(got, want)
    assert_alike(mx.stack(after), mx.stack(wanted))


@on_targets
@pytest.mark.parametrize(("size", "tiled"), [(128, True), (12, False)])
def test_delta_net_in_passes_of_any_size(target, size, tiled):
    """The states have each device's own layout, so they are judged by what follows from them."""
    rule = DeltaRule(2, 4, size, -mx.exp(normal(0, 4) - 2), normal(1, 4) * 9, Norm(normal(2, size), None, 1e-6), tiled)
    u, x, zeros = normal(3, 12, 8 * size), normal(4, 12, 12 * size + 8), mx.zeros((4, size, size))
    ops = CpuOps(mx.float32, target)
    whole, _ = ops.delta(u, x, [zeros], [12], rule)
    assert_alike(whole, PLAIN.delta(u, x, [zeros], [12], rule)[0], 2e-4)
    _, (early,) = ops.delta(u[:5], x[:5], [zeros], [5], rule)
    rows = mx.array([*range(5, 12), 0, 5])
    assert mx.array_equal(ops.delta(u[rows], x[rows], [early, zeros, early], [7, 1, 1], rule)[0], whole[rows])


SPECS = {
    "plain": AttentionSpec(3, 3, 64, 0.125),
    "grouped": AttentionSpec(6, 2, 20, 0.3),
    "window": AttentionSpec(4, 2, 24, 0.2, window=21),
    "sparse": AttentionSpec(4, 2, 16, 0.25, sparsity=BlockSparsity(24, 1, 4, 1)),
    "latent": AttentionSpec(5, 1, 152, 0.1, latent=140),
}
ATTENTION_CASES = [*(("host", name) for name in SPECS), *((target, "window") for target in TARGETS if target != "host")]


@pytest.mark.parametrize(("target", "name"), ATTENTION_CASES)
@settings(max_examples=10)
@given(shapes=st.lists(st.tuples(st.integers(0, 200), st.integers(1, 70)), min_size=1, max_size=3))
@example(shapes=[(0, 1), (190, 1), (63, 2), (150, 5), (0, 65)])
def test_attend(target, name, shapes):
    spec, results = SPECS[name], []
    x = normal(0, sum(count for _, count in shapes), spec.heads + spec.slots, spec.head_size)
    inputs = (x[:, : spec.heads], x[:, spec.heads :]) if spec.latent else (x, None)
    for ops in (CpuOps(mx.float32, TARGETS[target]), PLAIN):
        spans = []
        for start, count in shapes:
            first = max(0, start - spec.window - 3) if spec.window else 0
            entries = np.array(normal(start, spec.slots, start - first + count + 2, spec.head_size))
            entries[:, start - first :] = np.nan  # what a rewound cache may hold
            spans.append(Span(LayerCache(mx.array(entries), first), start, count))
        sinks = normal(1, spec.heads) if len(shapes) % 2 else None
        results.append([ops.attend(inputs[0], spans, spec, inputs[1], sinks), *(span.cache.entries for span in spans)])
    for got, want in zip(*results, strict=True):
        assert_alike(got, want)


@on_targets
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("count", [1, 40])
def test_a_narrow_cache_is_rounded_once(target, dtype, count):
    spec, ops = SPECS["window"], CpuOps(dtype, target)
    x = normal(0, count, spec.heads + spec.slots, spec.head_size)
    rounded = mx.concatenate([x[:, : spec.heads], x[:, spec.heads :].astype(dtype).astype(mx.float32)], axis=1)
    caches = [LayerCache(each.allocate((spec.slots, 64, spec.head_size), each.dtype)) for each in (ops, PLAIN)]
    got = ops.attend(x, [Span(caches[0], 0, count)], spec)
    assert_alike(got, PLAIN.attend(rounded, [Span(caches[1], 0, count)], spec))
    assert mx.array_equal(caches[0].entries, caches[1].entries)


@pytest.mark.parametrize(("target", "name"), ATTENTION_CASES)
@settings(max_examples=6)
@given(cuts=st.sets(st.integers(1, 199), max_size=30), has_sinks=st.booleans())
@example(cuts=set(range(1, 200)), has_sinks=False)
def test_attention_does_not_depend_on_how_tokens_are_grouped(target, name, cuts, has_sinks):
    spec, ops = SPECS[name], CpuOps(mx.float32, TARGETS[target])
    x, sinks = np.array(normal(0, 200, spec.heads + spec.slots, spec.head_size)), normal(1, spec.heads)

    def attend(cuts):
        cache = LayerCache(ops.allocate((spec.slots, 200, spec.head_size), ops.dtype))
        return np.concatenate(
            [
                ops.attend(mx.array(x[a:b]), [Span(cache, a, b - a)], spec, None, sinks if has_sinks else None)
                for a, b in pairwise([0, *sorted(cuts), 200])
            ]
        )

    np.testing.assert_array_equal(attend(cuts), attend(()))


def test_attend_refuses_a_full_cache():
    spec, ops = SPECS["plain"], CpuOps(mx.float32)
    with pytest.raises(IndexError):
        ops.attend(normal(0, 2, 9, 64), [Span(LayerCache(ops.allocate((6, 8, 64), mx.float32)), 7, 2)], spec)


def test_copy_entries():
    assert_twins(TARGETS["host"], "copy_entries", normal(0, 4, 10, 6), 3, 8, 16)


@given(size=st.integers(1, 3000), count=st.integers(1, 80))
def test_largest(size, count):
    x = mx.round(normal(size, 3, size) * 4)
    x[1, size // 2], x[2, : size // 2] = mx.nan, -mx.inf
    assert_twins(TARGETS["host"], "largest", x, count)
