"""Whole models on the graph that a Mac runs, with the kernels in it."""

import mlx.core as mx
import numpy as np
import pytest
from support.drafts import always_right
from support.tiny import FAMILY_NAMES, write_tiny

import mlx_run
from mlx_run.archs.layers.keys import Keys
from mlx_run.archs.load.blueprint import plan
from mlx_run.archs.network import Segment
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.plain import Ops
from mlx_run.quant.files.checkpoint import open_checkpoint

IDS = [(37 * i) % 250 + 6 for i in range(35)]  # past the tiny models' windows, blocks and sorted gathers
ALWAYS = {"softmax", "norm", "add_norm", "activate"}
EXPECTED = {"starcoder": ALWAYS} | dict.fromkeys(("glm", "phimoe"), ALWAYS | {"rotate", "route", "exact_linear"})


def network(folder, ops, quantize=None):
    return plan(open_checkpoint(folder), ops, quantize).build()


def keys_of(cache):
    return [state.entries for state in cache.states.values() if isinstance(state, Keys)]


def start(decoder, prompt=5):
    """Reads a prompt. Returns the cache, and a function that decodes one more token."""
    cache, positions = decoder.new_cache(0), iter(range(prompt, len(IDS)))
    cache.reserve(0, prompt, len(IDS), permit=lambda nbytes: None)
    mx.eval(decoder(mx.array(IDS[:prompt]), [Segment(cache, 0, prompt, 1)]))

    def step():
        position = next(positions)
        mx.eval(decoder(mx.array([IDS[position]]), [Segment(cache, position, 1, 1)]))

    return cache, step


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_logits_and_replies_are_those_of_plain_mlx(no_fallback, monkeypatch, tmp_path, family):
    folder = write_tiny(tmp_path, family)
    model = mlx_run.load(folder, "float32")
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    plain = mlx_run.load(folder, "float32")
    np.testing.assert_allclose(model.logits(IDS), plain.logits(IDS), atol=1e-4)
    options = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
    assert model.generate(IDS[:1], **options).tokens == plain.generate(IDS[:1], **options).tokens
    used = {name for name, kernel in model._engine.network.ops.kernels.items() if kernel.passed}
    assert used >= EXPECTED.get(family, ALWAYS - {"softmax"} if family == "gptoss" else ALWAYS)  # sinks go to MLX's own


@pytest.mark.parametrize("family", EXPECTED)
@pytest.mark.parametrize(("dtype", "allowed"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_sixteen_bits_stay_close_to_float32(no_fallback, monkeypatch, tmp_path, family, dtype, allowed):
    folder = write_tiny(tmp_path, family)
    got = np.array(mlx_run.load(folder, dtype).logits(IDS))
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    want = np.array(mlx_run.load(folder, "float32").logits(IDS))
    assert np.isfinite(got).all()
    assert np.median(np.abs(got - want).max(-1)) < allowed * want.std()  # rounding may flip a router here and there


@pytest.mark.parametrize("family", FAMILY_NAMES)
@pytest.mark.parametrize(("dtype", "quantize"), [(mx.bfloat16, 4), (mx.float16, None)], ids=["4-bit", "dense"])
@pytest.mark.parametrize("kind", [MetalOps, Ops])
def test_no_layer_is_promoted_to_float32(no_fallback, monkeypatch, tmp_path, family, dtype, quantize, kind):
    """A product has the wider type of its operands, so one float32 scale or activation would show in its result."""
    ops, seen = kind(dtype), set()

    def watch(name, operation):
        def watched(*arguments, **options):
            result = operation(*arguments, **options)
            seen.add((name, result.dtype))
            return result

        monkeypatch.setattr(ops, name, watched)

    for name in ("multiply", "gather", "linear", "experts", "softmax", "attend", "rotate", "activate"):
        watch(name, getattr(ops, name))
    cache, step = start(network(write_tiny(tmp_path, family), ops, quantize))
    step()
    assert {("multiply", dtype), ("attend", dtype)} <= seen
    assert [name for name, found in seen if found != dtype] == []
    assert {entries.dtype for entries in keys_of(cache)} == {dtype}


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_decoding_writes_the_cache_in_place(no_fallback, tmp_path, family):
    cache, step = start(network(write_tiny(tmp_path, family), MetalOps(mx.float32)))

    def addresses():
        mx.synchronize()
        return [np.asarray(entries).ctypes.data for entries in keys_of(cache)]

    before = addresses()
    for _ in range(3):
        step()
        assert addresses() == before


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_decoding_gives_metal_nothing_that_it_would_first_copy(emulator, no_fallback, monkeypatch, tmp_path, family):
    """Such copies are launches that no graph shows. The quantised products want each matrix packed, even of one row."""
    _, step = start(network(write_tiny(tmp_path, family), MetalOps(mx.float32), quantize=4))
    step()
    emulator.copied.clear()
    packed = []

    def watch(product):
        def watched(x, *arguments, **options):
            packed.append(memoryview(x).strides[-2:] == (x.shape[-1] * x.itemsize, x.itemsize))
            return product(x, *arguments, **options)

        return watched

    for name in ("quantized_matmul", "gather_qmm"):
        monkeypatch.setattr(mx, name, watch(getattr(mx, name)))
    step()
    assert packed
    assert all(packed)
    assert emulator.copied == []


def test_a_head_that_is_right_drafts_through_the_kernels(no_fallback, tmp_path):
    model = mlx_run.load(write_tiny(tmp_path, "qwen35", head=True, edit=always_right), "float32")
    options = {"max_tokens": 10, "seed": 0, "ignore_eos": True}
    reply = model.generate(IDS[:2], **options)
    assert reply.tokens == model.generate(IDS[:2], draft=False, **options).tokens
    assert reply.stats.drafted_tokens >= 5
