import numpy as np
import pytest
from support.tiny import write_tiny

import mlx_run


@pytest.fixture(params=["default", "mlx"])
def load(request, tmp_path, monkeypatch):
    """Loads a tiny model on this machine's kernels, or on the lazy, pipelined graph that a Mac runs."""
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx" if request.param == "mlx" else "")

    def load(family="llama", context=None, **settings):
        return mlx_run.load(write_tiny(tmp_path / family, family, **settings), dtype="float32", context=context)

    return load


@pytest.fixture
def prompt():
    return np.random.default_rng(0).integers(6, 264, 700).tolist()
