"""The checks of memory, with stand-ins for what a Mac's GPU reports."""

from types import SimpleNamespace

import gguf
import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support.tiny import COMMON, FAMILY_NAMES, finish_gguf, gguf_writer, wanted_tensors, write_tiny

import mlx_run
from mlx_run.app.engine.passes import Pass
from mlx_run.app.library.summary import summarise
from mlx_run.app.system import memory
from mlx_run.archs.layers.recurrent import Recurrence
from mlx_run.archs.ops.plain import Ops
from mlx_run.errors import MemoryLimitError


@pytest.fixture
def mac(monkeypatch):
    device = SimpleNamespace(working_set=22_906_503_168, active=0, wired=[])
    monkeypatch.setattr(memory, "on_gpu", lambda: True)
    monkeypatch.setattr(
        mx, "device_info", lambda: {"max_recommended_working_set_size": device.working_set, "memory_size": 32 << 30}
    )
    monkeypatch.setattr(mx, "get_active_memory", lambda: device.active)
    monkeypatch.setattr(mx, "set_wired_limit", device.wired.append)
    return device


def test_the_refusal_of_a_model_just_too_large_names_the_ways_on(mac):
    with pytest.raises(MemoryLimitError, match=r"23\.9 GB.*22\.9 GB.*iogpu\.wired_limit_mb=24576.*-q 3 \(18\.6 GB"):
        memory.check_model_fits("model", 23_900_000_000, lambda bits: 18_600_000_000 if bits <= 3 else 23_900_000_000)


def test_no_limit_is_advised_that_would_starve_the_system(mac):
    with pytest.raises(MemoryLimitError) as refusal:
        memory.check_model_fits("model", 80 << 30, lambda bits: 40 << 30)
    assert "iogpu" not in str(refusal.value)
    assert "-q" not in str(refusal.value)


def test_a_model_that_does_not_fit_loads_only_by_force(mac, tmp_path):
    mac.working_set = summarise(write_tiny(tmp_path)).needed_bytes - 1
    with pytest.raises(MemoryLimitError):
        mlx_run.load(tmp_path)
    assert mlx_run.load(tmp_path, force=True).generate("hi", max_tokens=2, ignore_eos=True).stats.reply_tokens == 2


def test_the_working_set_is_wired_before_the_first_weight_is_read(mac, tmp_path):
    seen = []
    mlx_run.load(write_tiny(tmp_path), progress=lambda *report: seen.append(list(mac.wired))).close()
    assert seen[0] == mac.wired == [mac.working_set]


def test_a_cache_that_would_not_fit_is_refused_and_a_smaller_one_is_not(mac, tmp_path, prompt):
    model = mlx_run.load(write_tiny(tmp_path), dtype="float32")
    mac.active = mac.working_set - 300 * 512  # a position takes 512 bytes
    with pytest.raises(MemoryLimitError, match=r"700 tokens.*about 232 tokens would fit"):
        model.generate(prompt)
    assert model.generate(prompt[:232], max_tokens=1, ignore_eos=True).tokens


def test_the_narrow_forms_are_taken_only_when_the_model_fits_no_other_way(mac, tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    monkeypatch.setattr(Ops, "slowdown", lambda ops, form: 1.1)
    values = COMMON | {"model_type": "llama", "hidden_size": 256, "intermediate_size": 256}
    config, shapes = wanted_tensors("llama", values, True)
    writer, q4_k = gguf_writer(path := tmp_path / "model.gguf", "llama", config), gguf.GGMLQuantizationType.Q4_K
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
        else:
            writer.add_tensor(name, np.zeros((shape[0], 144), np.uint8), raw_dtype=q4_k)
    finish_gguf(writer)
    roomy = summarise(path)
    mac.working_set = roomy.needed_bytes
    assert mlx_run.load(path).weight_bytes == roomy.weight_bytes
    mac.working_set -= 1
    assert mlx_run.load(path).weight_bytes == summarise(path).weight_bytes < 0.95 * roomy.weight_bytes


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_the_estimate_of_a_cache_is_within_five_per_cent_of_its_arrays(tmp_path, prompt, family):
    path = write_tiny(tmp_path, family)
    model = mlx_run.load(path)
    stream = model.stream(prompt, max_tokens=3, ignore_eos=True, draft=False)
    next(stream), next(stream)
    cache = stream._engine._readings[stream._job].cache
    for_drafts = sum(state.nbytes for state in cache.states.values() if isinstance(state, Recurrence))
    estimate = summarise(path).cache_bytes(702) - for_drafts
    assert estimate == pytest.approx(sum(array.nbytes for _, array in tree_flatten(cache.arrays())), rel=0.05)
    assert model.cache_bytes >= estimate * 0.95


def test_a_head_is_loaded_only_if_it_fits(mac, tmp_path):
    path = write_tiny(tmp_path, "qwen35", head=True)
    assert mlx_run.load(path)._engine.network.predictor
    mac.working_set = summarise(path).needed_bytes
    assert not mlx_run.load(path)._engine.network.predictor


def test_a_gpu_that_runs_out_ends_the_reply_with_one_line_and_frees_the_kept_caches(monkeypatch, tmp_path):
    def fail(_):
        raise RuntimeError("[METAL] Command buffer execution failed: Insufficient Memory (00000008).")

    model, options = mlx_run.load(write_tiny(tmp_path)), {"max_tokens": 3, "temperature": 0}
    want = model.generate([7, 8, 9], **options).tokens
    with monkeypatch.context() as patch, pytest.raises(MemoryLimitError, match="Memory ran out"):
        patch.setattr(Pass, "deliver", fail)
        model.generate([20, 21], **options)
    assert model._engine.cache_bytes == 0
    assert model.generate([7, 8, 9], **options).tokens == want
