import pytest

from mlx_run.app.library.catalog import first_run_advice, suggestion
from mlx_run.app.system.settings import set_default_model


@pytest.mark.parametrize(("gigabytes", "name"), [(1, None), (3, "qwen3-1.7b"), (11, "qwen3"), (50, "glm-4.7-flash")])
def test_the_suggestion_fits(monkeypatch, gigabytes, name):
    monkeypatch.setattr("mlx_run.app.system.memory.memory_limit", lambda: gigabytes * 10**9)
    assert getattr(suggestion(), "name", None) == name


def test_the_advice_is_given_once_and_only_to_the_starters_users(monkeypatch):
    monkeypatch.setattr("mlx_run.app.system.memory.memory_limit", lambda: 11 * 10**9)
    set_default_model("phi3")
    assert first_run_advice() is None
    set_default_model(None)
    assert "mlx-run default qwen3" in first_run_advice()
    assert first_run_advice() is None
