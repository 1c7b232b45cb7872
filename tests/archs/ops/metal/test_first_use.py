"""A kernel enters a model's graph only in a variant that has passed its check."""

import mlx.core as mx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.float64 import normal

from mlx_run.archs.ops import devices
from mlx_run.archs.ops.metal import launches, samples
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation, Branch, Convolution, Norm, Rotation, Routing
from mlx_run.quant.forms import DENSE
from mlx_run.quant.metal import kernel
from mlx_run.quant.packed import Packed

TWIN = Ops(mx.float32)


def assert_falls_back(ops, scores, capsys, reason):
    for _ in range(2):
        assert mx.array_equal(ops.softmax(scores, 0.5), TWIN.softmax(scores, 0.5))
    (line,) = capsys.readouterr().err.splitlines()
    assert "Metal kernel softmax" in line
    assert reason in line


@pytest.mark.parametrize(
    ("sound", "faulty", "reason"),
    [
        ("float total =", "flaot total =", "error:"),
        ("* inverse", "* inverse * 1.001f", "`shares` differs"),
        ("best = max(best, held[i])", "best = 0.0f", "`shares` differs"),
        ("total *= metal::precise::exp((earlier_best - best) * scale);", "", "`shares` differs"),
    ],
)
def test_a_faulty_kernel_gives_way_to_its_twin_with_one_line(gpu, plant, capsys, sound, faulty, reason):
    with plant(sound, faulty):
        assert_falls_back(MetalOps(mx.float32), normal(48, 1, 1), capsys, reason)


def test_a_variant_that_alone_fails_to_compile_is_caught_too(gpu, plant, capsys):
    ops = MetalOps(mx.float32)
    with plant("auto row_scores", "const device T* row_scores"):
        ops.softmax(normal(4, 1, 2), 0.5)
        assert not capsys.readouterr().err
        assert_falls_back(ops, normal(3, 1, 2), capsys, "error:")


def test_an_error_that_comes_only_at_evaluation_stays_out_of_the_graph(monkeypatch, capsys):
    def fails_late(inputs, **_):
        """As Metal's compiler does."""
        halves = inputs[0].astype(mx.float16)
        return [mx.gather_mm(halves, halves.swapaxes(-1, -2), mx.array([1, 0]), stream=mx.cpu)]

    with pytest.raises(RuntimeError) as late:
        mx.eval(fails_late([normal(2, 2, 2)]))
    monkeypatch.setattr(kernel, "build", lambda _: fails_late)
    assert_falls_back(MetalOps(mx.float32), normal(48, 1, 1), capsys, str(late.value))


def test_a_check_leaves_the_real_arguments_and_the_random_state_alone(no_fallback):
    mx.random.seed(1)
    expected = mx.random.uniform()
    mx.random.seed(1)
    ops = MetalOps(mx.float32)
    ops.softmax(mx.full((48, 1, 3), mx.nan), 1.0)
    assert ops.kernels["softmax"].passed
    assert mx.random.uniform() == expected


def test_lengths_do_not_recompile(emulator, no_fallback):
    ops = MetalOps(mx.float32)
    for queries, keys in [(1, 1), (1, 2), (3, 300), (1, 5000)]:
        ops.softmax(normal(8, queries, keys), 1 / keys, causal=True)
    assert len(emulator.launches) == len(ops.kernels["softmax"].passed) == 1


SIZES = st.sampled_from([1, 2, 3, 7, 8, 20])


@given(tokens=SIZES, heads=SIZES, width=SIZES, optional=st.booleans(), dtype=st.sampled_from([mx.float32, mx.bfloat16]))
def test_every_call_has_samples_of_its_own_variant(tokens, heads, width, optional, dtype):
    rows, cube = normal(tokens, width, dtype=dtype), normal(tokens, heads, width, dtype=dtype)
    vector = normal(width) if optional else None
    norm, head_norm = Norm(normal(width), vector, 1e-5), Norm(normal(heads, width), None, 1e-5) if optional else None
    rotation = Rotation(normal(tokens, width), normal(tokens, width), mx.arange(width, dtype=mx.uint32))
    chosen = mx.zeros((tokens, heads), mx.uint32)
    calls = {
        "softmax": ((), (cube, 1, cube[0] > 0 if optional else None, optional)),
        "norm": ((dtype,), (cube, norm)),
        "add_norm": (
            (dtype,),
            (normal(tokens, width), Branch(rows, vector, 1, Norm(normal(width), None, 1) if optional else None), norm),
        ),
        "activate": ((), (cube, Activation("gelu_tanh"), vector, None)),
        "rotate": ((), ([cube], None, rotation._replace(gains=cube[..., 0] if optional else None), heads, head_norm)),
        "mix": ((), (cube, chosen, cube[..., 0], normal(3, width) if optional else None, rows if optional else None)),
        "convolve": ((), (rows, normal(heads, width, dtype=dtype), Convolution(normal(width, heads + 1), "silu"))),
        "route": ((dtype,), (normal(tokens, width), Routing("sigmoid", 1, bias=vector))),
        "exact_linear": ((), (rows[: launches.FEW_TOKENS], Packed(DENSE, normal(heads, width)))),
    }
    for name, (fixed, arguments) in calls.items():
        plan = getattr(launches, name)
        variants = {kernel.variant_of(plan(*fixed, *sample)) for sample in getattr(samples, name)(*arguments)}
        assert variants == {kernel.variant_of(plan(*fixed, *arguments))}, name


@pytest.mark.parametrize(
    ("available", "device", "choice", "expected"),
    [(True, mx.gpu, "", True), (True, mx.cpu, "", False), (False, mx.gpu, "", False), (True, mx.gpu, "mlx", False)],
)
def test_the_kernels_are_chosen_on_a_metal_gpu(monkeypatch, available, device, choice, expected):
    monkeypatch.setattr(mx.metal, "is_available", lambda: available)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(device))
    monkeypatch.setenv("MLX_RUN_KERNELS", choice)
    assert isinstance(devices.choose_ops(), MetalOps) == expected
