"""Every kind of state keeps the cache's contract, whatever is done to it."""

import random
import weakref

import mlx.core as mx
import numpy as np
import pytest
from reference.cases import CASES, KEPT, expected_drafts, expected_logits, token_ids
from reference.checks import assert_gives_expected, errors, kernels  # noqa: F401
from reference.files import case_folder, llama_cpp
from support import tiny
from support.drafts import partly_right, untimed

import mlx_run
from mlx_run.archs import predictor
from mlx_run.archs.layers import keys
from mlx_run.archs.layers.recurrent import Recurrence
from mlx_run.archs.load.blueprint import plan
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.devices import choose_ops
from mlx_run.quant.files.checkpoint import open_checkpoint

IDS = token_ids(48)
STATEFUL = ["mistral-each-window", "qwen35", "lfm2", "gemma4", "glm-head"]
WITH_HEADS = [name for name, case in CASES.items() if case.head]


def blueprint_of(path):
    return plan(open_checkpoint(path), choose_ops("float32"))


def permit(nbytes):
    pass


def feed(network, cache, start, tokens, drafted=0, expected=0):
    cache.reserve(start, len(tokens), expected, permit)
    return np.array(network(mx.array(tokens, mx.uint32), [Segment(cache, start, len(tokens), len(tokens), drafted)]))


def wander(network):
    """Yields a position and the logits before it, among wrong drafts, returns to snapshots, and copies."""
    choices, cache, position, returns = random.Random(1), network.new_cache(0), 0, 3
    while position < len(IDS):
        firm = IDS[position : position + choices.randint(1, 4)]
        right = IDS[position + len(firm) :][: choices.randint(0, 3)]
        drafts = right + [7] * choices.randint(0, 3)
        if choices.random() < 0.5:
            logits = feed(network, cache, position, firm + drafts, len(drafts))
        else:  # as a draft model is fed
            passes = [feed(network, cache, position, firm)]
            passes += [feed(network, cache, position + len(firm) + i, [each], 1) for i, each in enumerate(drafts)]
            logits = np.concatenate(passes)
        position += len(firm + right)
        assert cache.resumes_at(position) == position
        yield position, logits[: len(firm + right)]
        if choices.random() < 0.4:
            cache.snapshot(position, permit)
        if returns and position > 20 and choices.random() < 0.3:
            position, returns = cache.resumes_at(position - choices.randint(0, 15)), returns - 1
            cache = cache.copy(position, permit) if choices.random() < 0.5 else cache


@pytest.fixture(params=["default", "mlx", "metal"])
def path(request, monkeypatch):
    """This machine's kernels, MLX's own, and our Metal kernels."""
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx" if request.param == "mlx" else "")
    if request.param == "metal":
        request.getfixturevalue("no_fallback")


@pytest.mark.parametrize("name", ["mistral-each-window", "starcoder-squared-relu"])
def test_what_no_kernel_was_written_for_goes_through_drafts_and_the_prefix_cache(tmp_path, monkeypatch, path, name):
    model = untimed(mlx_run.load(case_folder(tmp_path, name), "float32"))
    assert_gives_expected(model, name)
    options = {"max_tokens": 10, "temperature": 0, "seed": 1, "ignore_eos": True}
    first = model.generate(IDS[:30], draft=False, **options).tokens
    longer = [*IDS[:30], *first, 7, 8]
    model.forget()
    second = model.generate(longer, draft=False, **options).tokens
    assert np.array(model.logits(longer + second))[-11:-1].argmax(-1).tolist() == second
    model.forget()
    partly_right(monkeypatch, longer + second)
    assert model.generate(IDS[:30], **options).tokens == first
    reply = model.generate(longer, **options)
    assert reply.tokens == second
    assert reply.stats.drafted_tokens
    assert reply.stats.cached_tokens >= 39


@pytest.mark.parametrize("name", STATEFUL)
def test_reference_logits_through_drafts_snapshots_and_copies(tmp_path, monkeypatch, path, name):
    monkeypatch.setattr(keys, "STEP", 2)
    monkeypatch.setattr(keys, "MAX_DRAFT", 6)
    network, wanted = blueprint_of(case_folder(tmp_path, name)).build(), expected_logits(name, 48)
    for position, logits in wander(network):
        assert np.abs(logits[KEPT] - wanted[position - len(logits) : position]).max() < 2e-4 * wanted.std()


@pytest.mark.parametrize("name", STATEFUL)
def test_a_snapshot_outlives_the_text_after_it_until_it_is_forgotten(tmp_path, name):
    network = blueprint_of(case_folder(tmp_path, name)).build()
    cache = network.new_cache(0)
    feed(network, cache, 0, IDS[:20])
    cache.snapshot(20, permit)
    feed(network, cache, 20, [7] * 300)
    held = cache.nbytes
    assert cache.resumes_at(25) == (20 if cache.snapshot_bytes else 25)
    for own in (cache.copy(20, permit), cache.copy(20, permit)):
        assert errors(feed(network, own, 20, IDS[20:])[KEPT], expected_logits(name, 48)[20:]).max() < 2e-4
    cache.forget(20)
    if cache.snapshot_bytes:
        assert cache.resumes_at(25) == 0
        assert 0 < held - cache.nbytes <= cache.snapshot_bytes


@pytest.mark.parametrize("name", STATEFUL)
def test_the_estimate_is_what_is_allocated_for_a_long_prompt(tmp_path, name):
    blueprint = blueprint_of(case_folder(tmp_path, name))
    cache, length = blueprint.build(predictor=True).new_cache(0), 1000
    for start, count in [(0, 500), (500, 499), (999, 1)]:
        cache.reserve(start, count, length, permit)
    arrays = [array for each in cache.arrays() for array in (each if isinstance(each, tuple) else [each])]
    for_drafts = sum(state.nbytes for state in cache.states.values() if isinstance(state, Recurrence))
    estimate = blueprint.cache_bytes(length, predictor=True)
    assert estimate - for_drafts == cache.nbytes == sum(array.nbytes for array in arrays)


def test_the_estimate_is_what_is_allocated_with_drafts(tmp_path, kernels):  # noqa: F811
    blueprint = blueprint_of(tiny.write_tiny(tmp_path, "qwen35", linear_key_head_dim=128, linear_value_head_dim=128))
    network = blueprint.build()
    cache = network.new_cache(0)
    feed(network, cache, 0, IDS[:20])
    feed(network, cache, 20, IDS[20:23], drafted=2)
    mx.eval(cache.arrays())
    assert blueprint.cache_bytes(23) == cache.nbytes
    held = mx.get_active_memory()
    del cache
    assert held - mx.get_active_memory() == pytest.approx(blueprint.cache_bytes(23), rel=0.05)


def test_windows_stop_growing_and_shared_keys_hold_nothing(tmp_path):
    blueprint = blueprint_of(case_folder(tmp_path, "gemma4"))
    short, long = blueprint.layer_cache_bytes(1024), blueprint.layer_cache_bytes(10240)
    assert long == [short[0], 10 * short[1], 0, 0]
    assert blueprint.cuts == []


@pytest.mark.parametrize("source", ["folder", "gguf"])
@pytest.mark.parametrize("name", WITH_HEADS)
def test_the_multi_token_head_gives_reference_logits(tmp_path, monkeypatch, kernels, name, source):  # noqa: F811
    monkeypatch.setattr(predictor, "MOST_BEHIND", 5)
    blueprint = blueprint_of(
        case_folder(tmp_path, name) if source == "folder" else llama_cpp(name).write(tmp_path / "m")
    )
    assert blueprint.predictor_bytes
    assert blueprint.build().predictor is None
    network, wanted = blueprint.build(predictor=True), expected_drafts(name)
    cache, position = network.new_cache(0), 0
    for count, asks in [(1, True), (9, False), (6, False), (1, True), (2, True), (3, False), (20, True), (5, True)]:
        logits = feed(network, cache, position, [*IDS[position : position + count], 7, 8], drafted=2)[:count]
        assert np.abs(logits[KEPT] - expected_logits(name, 48)[position : position + count]).max() < 1e-3
        position += count
        if asks:
            cache.reserve(position, 2, 0, permit)
            drafted, hidden = network.predictor(cache, position, mx.array([IDS[position]], mx.uint32))
            assert np.abs(np.array(drafted)[KEPT] - wanted[position - 1]).max() < 2e-4 * wanted.std()
            mx.eval(network.predictor(cache, position + 1, mx.array([9], mx.uint32), hidden))


def test_dropping_a_network_frees_it_at_once(tmp_path):
    dropped = weakref.ref(blueprint_of(case_folder(tmp_path, "qwen35")).build(predictor=True))
    assert dropped() is None
