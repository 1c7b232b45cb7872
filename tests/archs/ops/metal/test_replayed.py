"""The kernels as a Mac has them: lazy, inside recordings, and under an engine that runs ahead."""

import gc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from support.float64 import normal
from support.tiny import write_tiny

import mlx_run
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Norm

OPTIONS = {"max_tokens": 6, "temperature": 0, "ignore_eos": True}
IDS = [6, 43, 80]


def on_new_thread(work, *arguments, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments, **options).result()


@pytest.mark.parametrize("family", ["glm", "qwen35moe", "gemma4", "phi3small"])
def test_threads_take_turns_and_nothing_outlives_the_model(replaying, no_fallback, monkeypatch, tmp_path, family):
    folder = write_tiny(tmp_path, family)
    with monkeypatch.context() as patch:
        patch.setenv("MLX_RUN_KERNELS", "mlx")
        mx.disable_compile()
        want = mlx_run.load(folder, "float32").generate(IDS, **OPTIONS | {"max_tokens": 12}).tokens
        mx.enable_compile()
    gc.collect()
    before = mx.get_active_memory()
    model = on_new_thread(mlx_run.load, folder, "float32")
    first = on_new_thread(model.generate, IDS, **OPTIONS).tokens
    streams = [model.stream(IDS + first[:count], **OPTIONS) for count in (6, 2)]
    assert [first, *(stream.finish().tokens for stream in streams)] == [want[:6], want[6:], want[2:8]]
    held = mx.get_active_memory() - before
    del model, streams
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() - before < held / 20


@pytest.mark.parametrize(("faulty", "reason"), [("+ epsilon", "error:"), ("+ 9 * eps", "differs")])
def test_a_variant_that_first_comes_and_fails_in_a_recording_is_replayed_as_its_twin(
    replaying, plant, capsys, faulty, reason
):
    ops, norm = MetalOps(mx.float32), Norm(normal(64), None, 1e-5)
    piece = ops.replayed(lambda x: ops.norm(x, norm))
    mx.eval(piece(normal(1, 64)))
    with plant("+ eps", faulty):
        for scale in (1, -3):
            x = normal(1, 64, dtype=mx.float16) * scale
            assert mx.allclose(piece(x), Ops(mx.float32).norm(x, norm))
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
