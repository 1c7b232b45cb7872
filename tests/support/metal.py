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
from mlx_run.quant.metal import kernel


@pytest.fixture(scope="session")
def shared_emulator(compiled_kernels):
    if sys.platform != "linux":
        pytest.skip("the Metal emulator runs on Linux")
    if missing := missing_compilers():
        (pytest.fail if "CI_REQUIRE_TOOLS" in os.environ else pytest.skip)(f"the Metal emulator needs {missing[0]}")
    return Emulator(compiled_kernels)


@pytest.fixture
def emulator(shared_emulator, monkeypatch):
    monkeypatch.setattr(mx.fast, "metal_kernel", shared_emulator.metal_kernel)
    shared_emulator.launches.clear()
    shared_emulator.copied.clear()
    mx.disable_compile()  # the emulator computes at once, so it cannot be traced
    yield shared_emulator
    mx.enable_compile()


@pytest.fixture
def gpu(request, monkeypatch):
    """The real GPU on a Mac, else the emulator. Models load with the Metal kernels."""
    if not mx.metal.is_available():
        request.getfixturevalue("emulator")
        monkeypatch.setattr(devices, "uses_cpu_kernels", lambda: False)
        monkeypatch.setattr(devices, "uses_metal_kernels", lambda: "MLX_RUN_KERNELS" not in os.environ)
    monkeypatch.delenv("MLX_RUN_KERNELS", raising=False)


@pytest.fixture
def no_fallback(gpu, capsys):
    """Else a test of a broken kernel would pass on its twin."""
    yield
    assert "Metal kernel" not in (notices := capsys.readouterr().err), notices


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
