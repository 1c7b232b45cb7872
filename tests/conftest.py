import os
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import mlx_run

pytest_plugins = ["support.metal"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

collect_ignore_glob = [] if find_spec("llvmlite") else ["*/cpu/*", "*/jit/*"]  # Linux's kernels

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


def new_home(folder, kernels):
    """Every home shares the compiled kernels, which would otherwise be compiled again for each test."""
    (folder / "kernels").symlink_to(kernels)
    return str(folder)


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels(tmp_path_factory):
    """Also gives fixtures of a wider scope than a test a home that is not the user's."""
    kernels = Path(tempfile.gettempdir()) / f"mlx-run-test-kernels-{os.getuid()}"
    kernels.mkdir(mode=0o700, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLX_RUN_HOME", new_home(tmp_path_factory.mktemp("home"), kernels))
        yield kernels


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch, compiled_kernels):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MLX_RUN_HOME", new_home(folder, compiled_kernels))
    return folder


def from_hub(repository):
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    try:
        patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
        return Path(snapshot_download(repository, **patterns))
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{repository} is not cached and the hub cannot be reached ({type(error).__name__})")


@pytest.fixture(scope="session")
def hub_folder():
    return from_hub


@pytest.fixture(scope="session")
def trained_folder():
    return from_hub(TRAINED)


@pytest.fixture(scope="session")
def trained_model(trained_folder):
    return mlx_run.load(trained_folder)
