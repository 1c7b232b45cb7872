"""Kernels against their twins in float32, which test_plain.py holds to the formulas."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support.float64 import normal, wide

from mlx_run.archs.layers.rope import Pairing
from mlx_run.archs.ops.metal import launches
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation, AttentionSpec, Branch, Convolution, LayerCache, Norm, Routing, Span
from mlx_run.quant.forms import DENSE
from mlx_run.quant.packed import Packed

PLAIN = Ops(mx.float32)


@pytest.fixture
def agrees(no_fallback):
    """Also says which kernels ran."""

    def check(name, *arguments):
        ops = MetalOps(mx.float32)
        got, want = (getattr(each, name)(*arguments) for each in (ops, PLAIN))
        for pair in zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]:
            np.testing.assert_allclose(*map(wide, pair), rtol=1e-4, atol=1e-4, strict=True)
        return {name for name, kernel in ops.kernels.items() if kernel.passed}

    return check


def test_a_normed_branch_with_a_gain(agrees):
    first, then = (Norm(normal(300, seed=seed), None, 1e-6) for seed in (1, 2))
    branch = Branch(normal(3, 300, seed=3), normal(300, seed=4), 0.5, first, normal(1))
    assert agrees("add_norm", normal(3, 300), branch, then) == {"add_norm"}
    assert not agrees("add_norm", normal(3, 300), branch._replace(norm=replace(first, bias=normal(300))), then)


@pytest.mark.parametrize("kind", ["geglu", "gegelu_halves", "gelu", "squared_relu"])
def test_activations_with_each_expert_s_bias(agrees, kind):
    used = agrees("activate", normal(3, 1, 70), Activation(kind, 1.5), normal(4, 70), mx.array([3, 0, 3], mx.uint32))
    assert bool(used) == (kind in launches.ACTIVATIONS)


@pytest.mark.parametrize(("widths", "is_taken"), [((80, 40, 120), True), ((200, 40), True), ((60, 180), False)])
def test_rotating_several_products(agrees, widths, is_taken):
    weights = tuple(Packed(DENSE, normal(width, 16, seed=width)) for width in widths)
    angles = wide(normal(3, 8))
    pairing = Pairing(40, 8)
    rotation = pairing.rotation(*pairing.waves(np.cos(angles), np.sin(angles)))._replace(gains=normal(3, 3))
    used = agrees("linear_rotated", normal(3, 16), weights, normal(240), rotation, 3, Norm(normal(5, 40), None, 1e-6))
    assert ("rotate" in used) == is_taken


@pytest.mark.parametrize("shared", [None, 40])
def test_routing_and_mixing_with_a_gated_shared_expert(agrees, shared):
    arrays = {"logit_bias": normal(40, seed=1), "expert_scales": normal(40, seed=2)}
    routing, logits = Routing("softmax", 3, shared=shared, gates_shared=True, **arrays), normal(2, 41)
    assert agrees("route", logits, routing) == {"route"}
    (chosen, weights), apart = PLAIN.route(logits, routing), None if shared else normal(2, 300)
    assert agrees("mix", normal(chosen.size, 1, 300), chosen, weights, normal(41, 300), apart) == {"mix"}


@pytest.mark.parametrize(("kind", "reach"), [("silu", 4), ("gated", 3)])
def test_convolution(agrees, kind, reach):
    for tokens in (1, 7):
        arguments = normal(tokens, 900), normal(reach - 1, 300, seed=1), Convolution(normal(300, reach), kind)
        assert agrees("convolve_run", *arguments) == {"convolve"}


@pytest.mark.parametrize(
    ("spec", "has_sinks"),
    [(AttentionSpec(4, 2, 64, 0.2, window=21), True), (AttentionSpec(3, 1, 96, 0.1, latent=64), False)],
)
def test_several_sequences_attend_in_one_launch(agrees, monkeypatch, spec, has_sinks):
    spans = []
    for start, count in ((0, 1), (90, 3), (37, 1)):
        first = max(0, start - 25) if spec.window else 0
        entries = normal(spec.slots, start - first + count + 2, spec.head_size, seed=start)
        entries[:, -2:] = mx.nan  # what a rewound cache may hold
        spans.append(Span(LayerCache(entries, first), start, count))
    arguments = normal(5, (spec.heads + 1) * spec.head_size), spans, spec, normal(spec.heads) if has_sinks else None
    assert "attend" in agrees("attend_stored", *arguments)
    spans[2].start -= 1
    monkeypatch.setattr(launches, "LONG_CONTEXT", 20)
    assert "attend" not in agrees("attend_stored", *arguments)
