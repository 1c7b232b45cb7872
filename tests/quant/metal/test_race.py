"""The race's verdicts, on a clock that gives each product a set time."""

import math
import os
import time
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as mx
import pytest

from mlx_run.quant.metal import kernel, race
from mlx_run.quant.metal.products import MetalProducts
from mlx_run.quant.metal.samples import random_weights
from mlx_run.quant.planes import PLANES

Q6_K = PLANES["Q6_K"]


@pytest.fixture
def track(metal, monkeypatch):
    """`costs` has the seconds of a product by (whether it is ours, whether it is of one token)."""
    track = SimpleNamespace(now=0.0, owed=0.0, costs=dict.fromkeys([(0, 0), (0, 1), (1, 0), (1, 1)], 1e-4))
    linear, evaluate = MetalProducts.linear, mx.eval

    def timed_linear(products, x, weights):
        if x.shape[1] != race.SIDE:
            return linear(products, x, weights)
        track.owed += track.costs[weights[0].form == Q6_K, x.shape[0] == 1]
        return x

    def timed_eval(*arrays):
        track.now, track.owed = track.now + track.owed, 0.0
        evaluate(*arrays)

    monkeypatch.setattr(MetalProducts, "linear", timed_linear)
    monkeypatch.setattr(mx, "eval", timed_eval)
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: track.now, time=time.time))
    monkeypatch.setattr(race, "SIDE", 512)
    return track


def slowdown():
    return MetalProducts(mx.float32).slowdown(Q6_K)


@pytest.mark.parametrize(("token", "prompt", "verdict"), [(0.7, 0.9, 0.9), (0.7, 3, 3), (1.5, 1, 1.5)])
def test_the_worse_of_a_token_and_a_prompt_decides(track, token, prompt, verdict):
    track.costs |= {(1, 1): token * 1e-4, (1, 0): prompt * 1e-4}
    assert slowdown() == pytest.approx(verdict)


def test_five_types_take_about_a_second_at_the_speed_of_the_smallest_chip(track):
    """By its 2 TFLOPS and 60 GB/s."""
    track.costs = {(0, 0): 0.009, (1, 0): 0.009, (0, 1): 0.0003, (1, 1): 0.0003}
    slowdown()
    assert 5 * track.now < 1.2


def test_the_verdict_lasts_until_the_chip_or_a_version_changes(track, monkeypatch):
    assert slowdown() == pytest.approx(1)
    changes = [
        (mx, "device_info", lambda: {"device_name": "another"}),
        (mx, "__version__", "9"),
        (race, "_kernels", bytes),
    ]
    for times, change in enumerate(changes, 2):
        track.costs[1, 1] = times * 1e-4
        assert slowdown() == pytest.approx(times - 1)
        monkeypatch.setattr(*change)
        assert slowdown() == pytest.approx(times)


@pytest.mark.parametrize("damage", [b"", b"null", b"[1, 2]", b"[0, 0, 0, 0]", b'["a", 1, 1, 1]', b"\xff"])
def test_a_damaged_record_is_raced_again(track, home, damage):
    slowdown()
    (record,) = (home / "races").iterdir()
    record.write_bytes(damage)
    assert slowdown() == pytest.approx(1)


def test_a_home_that_cannot_be_written_loses_only_the_record(track, home):
    (home / "races").touch()
    assert slowdown() == pytest.approx(1)


def test_a_kernel_that_fails_its_check_loses_without_being_timed(track, plant, capsys):
    with plant("step + 8]", "step + 7]"):
        assert slowdown() == math.inf
    assert "Metal kernel strips" in capsys.readouterr().err
    assert track.now == 0
    assert slowdown() == math.inf


def test_a_failure_is_tried_again_the_next_day_and_a_time_is_not(track, home):
    race.remember(Q6_K, mx.float32, race.FAILED)
    (record,) = (home / "races").iterdir()
    for cost in (1e-4, 5e-4):
        track.costs[1, 1] = cost
        os.utime(record, (0, time.time() - 25 * 3600))
        assert slowdown() == pytest.approx(1)


@pytest.mark.parametrize(
    "message",
    [
        "[malloc] Unable to allocate 65536 bytes.",
        "[METAL] Command buffer execution failed: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory).",  # noqa: E501
    ],
)
def test_a_lack_of_memory_is_not_held_against_the_kernel(track, monkeypatch, message):
    products, x = MetalProducts(mx.float32), mx.ones((1, 256))
    weights = (random_weights(Q6_K, (8, 256), mx.float32),)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(kernel, "run", Mock(side_effect=RuntimeError(message)))
        products.linear(x, weights)
    products.linear(x, weights)
    assert products.kernels["vectors"].passed
    assert slowdown() == pytest.approx(1)


def test_a_failure_after_the_race_is_mended_now_and_avoided_at_the_next_start(track, plant, capsys):
    products, stack = MetalProducts(mx.float32), random_weights(Q6_K, (2, 8, 256), mx.float32)
    assert products.slowdown(Q6_K) == pytest.approx(1)
    x, experts = mx.ones((2, 1, 256)), mx.array([0, 1], mx.uint32)
    with plant("uint(experts[slot])", "0"):
        got = products.gather(x, (stack,), None, experts)
    assert mx.allclose(got, x @ Q6_K.decode(stack.arrays).swapaxes(1, 2), atol=1e-4)
    assert "Metal kernel vectors" in capsys.readouterr().err
    assert slowdown() == math.inf


@pytest.mark.parametrize("name", ["Q3_K", "Q6_K"])
def test_both_sides_really_run(metal, monkeypatch, capsys, name):
    for setting, value in {"SIDE": 256, "MATRICES": 2, "ROUNDS": 1, "PRODUCTS": {1: 3, 17: 1}}.items():
        monkeypatch.setattr(race, setting, value)
    products = MetalProducts(mx.float32)
    assert all(0 < seconds < math.inf for seconds in race.run(products, PLANES[name]))
    assert [each for each, kernel in products.kernels.items() if kernel.passed] == ["vectors", "tiles"]
