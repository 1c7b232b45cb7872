import pytest

from mlx_run.app.library.catalog import first_run_advice, suggestion
from mlx_run.app.system.settings import set_default_model


@pytest.mark.parametrize(
    ("gigabytes", "name"),
    [
        (1, None),
        (3, "qwen3.5-2b"),
        (5.7, "qwen3.5-4b"),
        (11, "qwen3.5-9b"),
        (17, "gpt-oss-20b"),
        (22.9, "gemma4-26b"),
        (38, "qwen3.5-35b"),
    ],
)
def test_the_suggestion_fits(monkeypatch, gigabytes, name):
    monkeypatch.setattr("mlx_run.app.system.memory.memory_limit", lambda: gigabytes * 10**9)
    assert getattr(suggestion(), "name", None) == name


def test_the_advice_is_given_once_and_only_to_the_starters_users(monkeypatch):
    monkeypatch.setattr("mlx_run.app.system.memory.memory_limit", lambda: 11 * 10**9)
    set_default_model("phi3")
    assert first_run_advice() is None
    set_default_model(None)
    assert "mlx-run default qwen3.5-9b`" in first_run_advice()
    assert first_run_advice() is None
