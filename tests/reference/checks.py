"""Comparing logits, as a share of the reference's spread."""

import numpy as np
import pytest
from reference.cases import CASES, KEPT, expected_logits, token_ids

import mlx_run

# Close enough in float32 to tell erf from tanh in a GELU. In 16 bits the median position counts, because rounding can
# flip a router's choice at a few.
TOLERANCES = {"float32": 1e-4, "float16": 0.01, "bfloat16": 0.08}


@pytest.fixture(params=["default", "mlx"])
def kernels(request, monkeypatch):
    """Runs a test on this machine's kernels, and on the graph that a Mac runs."""
    monkeypatch.setenv("MLX_RUN_KERNELS", "" if request.param == "default" else request.param)


def logits_of(path, dtype="float32", length=48, **options):
    return np.array(mlx_run.load(path, dtype, **options).logits(token_ids(length)))


def errors(got, wanted):
    """For each position."""
    assert got.shape == wanted.shape
    return np.abs(got - wanted).max(axis=-1) / wanted.std()


def assert_gives_expected(model, name, dtype="float32"):
    for length in CASES[name].lengths:
        error = errors(np.array(model.logits(token_ids(length)))[KEPT], expected_logits(name, length))
        assert (error.max() if dtype == "float32" else np.median(error)) < TOLERANCES[dtype], f"{length} tokens"


def assert_decodes_as_a_fresh_pass(model, prompt, count=6):
    """Each greedy token, which comes from the cache, is the best of a pass over all that came before it."""
    tokens = list(model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True, draft=False).tokens)
    assert tokens == [int(model.logits(prompt + tokens[:index])[-1].argmax()) for index in range(count)]
