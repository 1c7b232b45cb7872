"""Fixtures for Metal kernels: the GPU on a Mac, the emulator elsewhere."""

import os
import sys
from contextlib import contextmanager
from unittest.mock import patch

import mlx.core as mx
import pytest
from support.emulator import Emulator
from support.emulator.toolchain import missing_compilers

from mlx_run.archs.ops import devices
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.replay import replayed
from mlx_run.quant.metal import kernel
from mlx_run.quant.metal.products import MetalProducts


@pytest.fixture(scope="session")
def shared_emulator(compiled_kernels):
    if sys.platform != "linux":
        pytest.skip("the Metal emulator runs on Linux")
    if missing := missing_compilers():
        (pytest.fail if "CI_REQUIRE_TOOLS" in os.environ else pytest.skip)(f"the Metal emulator needs {missing[0]}")
    return Emulator(compiled_kernels)


@contextmanager
def emulate(emulator, monkeypatch):
    monkeypatch.setattr(mx.fast, "metal_kernel", emulator.metal_kernel)
    emulator.launches.clear()
    emulator.copied.clear()
    mx.disable_compile()  # a call that computes at once cannot be traced
    yield emulator
    mx.enable_compile()


def replay_lazily(emulator, monkeypatch):
    """Kernels become nodes of the graph, and a model's pieces are recorded and replayed."""
    monkeypatch.setattr(emulator, "is_lazy", True)
    monkeypatch.setattr(Ops, "replayed", lambda ops, piece: replayed(piece))
    mx.enable_compile()


def choose_metal(monkeypatch):
    """Models load with the Metal kernels, and as if every race were a tie."""
    monkeypatch.setattr(devices, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(devices, "uses_metal_kernels", lambda: "MLX_RUN_KERNELS" not in os.environ)
    monkeypatch.setattr(MetalProducts, "slowdown", lambda *_: 1.0)
    monkeypatch.delenv("MLX_RUN_KERNELS", raising=False)


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    with emulate(shared_emulator, monkeypatch):
        yield shared_emulator


@pytest.fixture
def metal(request):
    """The real GPU on a Mac, else the emulator."""
    if not mx.metal.is_available():
        request.getfixturevalue("emulator")


@pytest.fixture
def gpu(metal, monkeypatch):
    choose_metal(monkeypatch)


@pytest.fixture
def no_fallback(gpu, capsys):
    """Else a test of a broken kernel would pass on its twin."""
    yield
    assert "Metal kernel" not in (notices := capsys.readouterr().err), notices


@pytest.fixture
def replaying(gpu, request, monkeypatch):
    if not mx.metal.is_available():
        replay_lazily(request.getfixturevalue("emulator"), monkeypatch)


@pytest.fixture
def plant():
    """Within `with plant(sound, faulty)`, kernels are built with that one edit to their source."""

    @contextmanager
    def planted(sound, faulty):
        sources, read_source = [], kernel.read_source

        def read_edited(name):
            sources.append(read_source(name))
            return sources[-1].replace(sound, faulty)

        with patch.object(kernel, "read_source", read_edited):
            yield
        assert sound in "".join(sources)

    return planted
