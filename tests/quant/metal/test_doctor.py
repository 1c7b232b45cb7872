import mlx.core as mx
import pytest

from mlx_run.app.cli import run
from mlx_run.archs.ops import devices
from mlx_run.archs.ops.metal import survey
from mlx_run.archs.ops.metal.ops import MetalOps
from mlx_run.quant.metal import race
from mlx_run.quant.metal import survey as product_survey
from mlx_run.quant.planes import PLANES


@pytest.fixture(autouse=True)
def short_race(monkeypatch):
    monkeypatch.setattr(product_survey, "COMMON", [PLANES["Q6_K"]])
    monkeypatch.setattr(race, "run", lambda *_: race.Times(1e-4, 3e-3, 2e-4, 2e-3))


def report(capsys, exit_code):
    assert run(["doctor"]) == exit_code
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_without_our_kernels(monkeypatch, capsys):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    rows = {row[0]: " ".join(row[1:]) for row in report(capsys, 0) if row}
    assert f"mlx {mx.__version__}" in rows["Versions"]
    assert "GB" in rows["Memory"]
    assert rows["Device"].startswith("GPU" if mx.metal.is_available() else "CPU")
    assert rows["Kernels"] == "MLX's own only"


def test_the_product_is_checked_on_this_machines_own_kernels(capsys):
    assert ["4-bit", "product", "ok", "ok", "ok"] in report(capsys, 0)


def test_a_wrong_product_is_named(monkeypatch, capsys):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    product = mx.quantized_matmul
    monkeypatch.setattr(mx, "quantized_matmul", lambda *arguments: product(*arguments)[:, ::-1])
    assert ["4-bit", "product", "FAILED", "FAILED", "FAILED"] in report(capsys, 1)


def test_every_kernel_is_checked_in_every_dtype(gpu, monkeypatch, capsys):
    tried = []
    monkeypatch.setattr(survey, "MetalOps", lambda dtype: tried.append(MetalOps(dtype)) or tried[-1])
    rows = report(capsys, 0)
    assert len(tried) == 3
    for name in tried[0].kernels:
        assert [name, "ok", "ok", "ok"] in rows
        assert all(ops.kernels[name].passed for ops in tried)
    assert ["Q6_K", "0.100", "0.200", "3.000", "2.000", "Q6_K", "planes"] in rows


def test_a_failed_check_is_named(gpu, plant, capsys):
    with plant("+ numbers[partners[i]]", "- numbers[partners[i]]"):
        rows = report(capsys, 1)
    assert ["rotate", "FAILED", "FAILED", "FAILED"] in rows
    assert ["softmax", "ok", "ok", "ok"] in rows
    assert "differs" in rows[-1]


def test_a_rare_type_that_once_failed_is_tried_again(metal, monkeypatch, plant, capsys):
    monkeypatch.setattr(devices, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(devices, "uses_metal_kernels", lambda: True)
    monkeypatch.setattr(survey, "survey", lambda _: {})
    race.remember(PLANES["IQ4_NL"], mx.float32, race.FAILED)
    with plant("table[pair >> 16]", "table[0]"):
        assert ["IQ4_NL", "FAILED", "FAILED", "6-bit", "group", "64"] in report(capsys, 1)
    assert ["IQ4_NL", "0.100", "0.200", "3.000", "2.000", "6-bit", "group", "64"] in report(capsys, 0)
    assert race.recall(PLANES["IQ4_NL"], mx.float32) is None
