"""Replaying recorded graphs, as a GPU does."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from support.tiny import write_tiny

import mlx_run
from mlx_run.archs.ops import devices, replay
from mlx_run.archs.ops.plain import Ops


@pytest.mark.skipif(not (mx.metal.is_available() or shutil.which("g++")), reason="MLX compiles for a CPU with g++")
def test_python_runs_twice_for_each_count_of_tokens_and_always_for_a_prompt():
    counts, weight = [], mx.array([[1.0, 2.0], [3.0, 4.0]])
    piece = replay.replayed(lambda x, more: counts.append(len(x)) or (x @ weight, more))
    for tokens in (1, 1, 1, 3, 1, 3, 3, 100, 100, 100):
        x = np.random.default_rng(len(counts)).standard_normal((tokens, 2), np.float32)
        np.testing.assert_allclose(piece(mx.array(x), (None,))[0], x @ np.array(weight), atol=1e-5)
    assert counts == [1, 1, 3, 3, 100, 100, 100]


def test_no_thread_keeps_the_weights_of_a_piece_that_is_gone():
    def use(piece):
        mx.eval([piece(mx.ones((1, 1024))) for _ in range(3)])
        mx.synchronize()

    gc.collect()
    before = mx.get_active_memory()
    mx.eval(weight := mx.ones((1024, 1024)))
    pieces = [replay.replayed(lambda x, weight=weight: x @ weight)]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: use(pieces[0])).result()
        use(pieces[0])
        del weight, pieces[0]
        assert mx.get_active_memory() - before < 1 << 20


def test_replayed_steps_give_the_same_replies(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    folder, options = (
        write_tiny(tmp_path, "llama", num_hidden_layers=3),
        {"max_tokens": 12, "temperature": 0, "ignore_eos": True},
    )

    def replies():
        model = mlx_run.load(folder, "float32")
        streams = [model.stream([7, 8, 9], **options), model.stream([30] * 40, **options | {"max_tokens": 6})]
        return [stream.finish().tokens for stream in streams]

    want = replies()
    monkeypatch.setattr(Ops, "replayed", lambda ops, piece: replay.replayed(piece))
    assert replies() == want


@pytest.mark.parametrize(
    ("chip", "fits", "named", "expected"),
    [
        ("applegpu_g13s", True, None, mx.float16),
        ("applegpu_g14g", True, None, mx.float16),
        ("applegpu_g14g", False, None, mx.bfloat16),
        ("applegpu_g14g", True, "bfloat16", mx.bfloat16),
        ("applegpu_g15s", True, None, mx.bfloat16),
    ],
)
def test_the_default_dtype_follows_the_chip(monkeypatch, chip, fits, named, expected):
    monkeypatch.setattr(devices, "on_gpu", lambda: True)
    monkeypatch.setattr(devices, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": chip})
    monkeypatch.setattr(devices.os, "environ", {})
    assert devices.choose_ops(named, fits).dtype == expected
    assert devices.os.environ == {"MLX_ENABLE_TF32": "0"}
