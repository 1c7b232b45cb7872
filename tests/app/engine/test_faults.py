"""What must not reach a reply: the clock, its neighbours' failures, a type that overflows."""

import subprocess
import sys
import weakref

import mlx.core as mx
import numpy as np
import pytest
from support.drafts import partly_right
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.api import loading
from mlx_run.app.engine import prefixes, scheduler
from mlx_run.app.engine.drafting import drafter
from mlx_run.archs.ops.plain import Ops
from mlx_run.errors import NumericalError

SEEDED = {"seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


def rounding_by_size(monkeypatch):
    """As a GPU's kernels do, and more: every product shows how many rows its pass had."""
    linear = Ops.linear
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    monkeypatch.setattr(Ops, "linear", lambda ops, x, *rest: linear(ops, x, *rest) * (1 + x.shape[0] % 7 / 64))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_in_16_bits_a_seeded_reply_owes_nothing_to_caches_drafts_or_other_replies(
    tmp_path, monkeypatch, prompt, family
):
    rounding_by_size(monkeypatch)
    monkeypatch.setattr(prefixes, "BLOCK", 32)
    model, ids = mlx_run.load(write_tiny(tmp_path, family, rope_scaling=None), "bfloat16"), prompt[:75]
    cold = model.generate(ids, **SEEDED)
    partly_right(monkeypatch, ids + cold.tokens)
    again = model.generate(ids, **SEEDED)
    assert (again.logprobs, again.stats.cached_tokens) == (cold.logprobs, 64)
    model.forget()
    model.generate(prompt[:90], max_tokens=2)
    model.generate(prompt[:40], **SEEDED)
    others = [model.stream(prompt[start:150], ignore_eos=True) for start in (0, 100)]
    next(others[1])
    assert model.generate(ids, **SEEDED).logprobs == cold.logprobs


def test_in_float32_the_drafts_of_a_seeded_reply_owe_nothing_to_the_clock(tmp_path, monkeypatch, prompt):
    rounding_by_size(monkeypatch)
    replies, path = [], write_tiny(tmp_path)
    for seed in range(3):
        ticks = iter(np.random.default_rng(seed).pareto(1, 10_000).cumsum())
        for module in (scheduler, drafter):
            monkeypatch.setattr(module, "perf_counter", ticks.__next__)
        bias = {7: 20, 8: 20}
        replies.append(
            mlx_run.load(path, "float32").generate(prompt[:9], **SEEDED | {"max_tokens": 40}, logit_bias=bias)
        )
    assert replies[0].logprobs == replies[1].logprobs == replies[2].logprobs
    assert replies[0].stats.drafted_tokens


@pytest.mark.parametrize("after", [0, 1])
def test_a_progress_callback_that_raises_fails_only_its_own_stream(load, prompt, after):
    model = load()
    expected = model.generate(prompt[:5], **SEEDED).tokens
    running = model.stream(prompt[:5], **SEEDED)
    next(running)
    failing = model.stream(prompt[10:30], progress=lambda stage, done, total: done < after or 1 / 0)
    assert running.finish().tokens == expected
    with pytest.raises(ZeroDivisionError):
        failing.finish()


FORK = """
import os, signal, sys, mlx_run
model = mlx_run.load(sys.argv[1])
stream = model.stream("hello", ignore_eos=True)
next(stream)
if child := os.fork():
    os.waitpid(child, 0)
    sys.exit(print(len(model.generate("hi", max_tokens=2, ignore_eos=True).tokens)))
signal.alarm(60)
for attempt in (stream.finish, lambda: model.generate("a"), model.forget, lambda: mlx_run.load(model.path)):
    try:
        attempt()
    except mlx_run.Error as error:
        print("spawn" in str(error), flush=True)
os._exit(0)
"""


def test_a_forked_child_gets_an_error_and_its_parent_goes_on(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", FORK, write_tiny(tmp_path)], text=True, timeout=120)
    assert printed.split() == ["True"] * 4 + ["2"]


@pytest.fixture
def overflowing(tmp_path, monkeypatch):
    """On a Mac whose default is float16, a model whose activations pass that type's range at token 77 alone."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 100 * (np.arange(264) == 77)
        for part in ("gate", "up"):
            tensors[f"model.layers.0.mlp.{part}_proj.weight"][0, 0] = 200
        tensors["model.layers.0.self_attn.o_proj.weight"][0] = 0

    monkeypatch.setattr(loading, "choose_ops", lambda dtype, *_: Ops(getattr(mx, dtype or "float16")))
    return write_tiny(tmp_path, edit=edit)


def test_after_an_overflow_in_float16_every_reply_goes_on_in_bfloat16(overflowing, prompt):
    model = mlx_run.load(overflowing)
    forced = {"temperature": 0, "max_tokens": 8, "frequency_penalty": 20, "ignore_eos": True}
    streams = [model.stream([9, 9], logit_bias={10: 90, 11: 80, 77: 75, 12: 60}, **forced)]
    streams.append(model.stream([8, 8], logit_bias={77: -100}, **forced))
    first, second = ([token for piece in stream for token in piece.tokens] for stream in streams)
    assert (first[:3], len(first), len(second)) == ([10, 11, 77], 8, 8)
    assert model._engine.network.ops.dtype == mx.bfloat16
    assert first == mlx_run.load(overflowing, "bfloat16").generate([9, 9], **streams[0]._job.options.__dict__).tokens


def test_logits_survive_an_overflow_too_unless_float16_was_asked_for(overflowing):
    model, ids = mlx_run.load(overflowing), [9, 10, 11, 12, 13, 77, 14]
    model._engine.chunk = 2
    np.testing.assert_allclose(model.logits(ids), mlx_run.load(overflowing, "float32").logits(ids), atol=0.15)
    with pytest.raises(NumericalError, match="bfloat16"):
        mlx_run.load(overflowing, "float16").generate(ids)


@pytest.mark.parametrize("use", ["generate", "logits"])
def test_the_float16_weights_are_gone_before_the_others_load(overflowing, use):
    model, alive = mlx_run.load(overflowing), []
    model.generate([9, 10], max_tokens=1)
    engine, widened = model._engine, model._engine._widened
    old = weakref.ref(engine.network.layers[0].mixer)
    engine._widened = lambda: alive.append(old()) or widened()
    getattr(model, use)([9, 10, 77], **{"max_tokens": 1} if use == "generate" else {})
    assert alive == [None]
