import json
import os

import pytest

from mlx_run import Error
from mlx_run.app.library.catalog import first_run_advice, suggestion
from mlx_run.app.system.settings import default_model, set_default_model


def test_the_default_is_kept_with_settings_that_we_do_not_know(home):
    assert default_model() is None
    (home / "settings.json").write_text('{"version": 1, "later": true}')
    set_default_model("é/b")
    assert json.loads((home / "settings.json").read_text()) == {"version": 1, "later": True, "default_model": "é/b"}


def test_a_failed_write_keeps_the_old_settings(home, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    set_default_model("phi3")
    before = sorted(home.iterdir())
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        set_default_model("qwen3")
    assert (default_model(), sorted(home.iterdir())) == ("phi3", before)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{", "not valid JSON"),
        ("[]", "does not hold"),
        ('{"default_model": 1}', "does not"),
        ('{"version": 2}', "newer"),
    ],
)
def test_settings_that_we_cannot_read_are_left_alone(home, content, expected):
    (home / "settings.json").write_text(content)
    with pytest.raises(Error, match=expected):
        set_default_model("phi3")
    assert (home / "settings.json").read_text() == content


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
