import errno
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_run import Error
from mlx_run.app.system.settings import Setting, default_model, set_default_model


def test_the_default_is_kept_with_settings_that_we_do_not_know(home):
    assert default_model() is None
    (home / "settings.json").write_text('{"version": 1, "later": true}')
    set_default_model("é/b")
    assert json.loads((home / "settings.json").read_text()) == {"version": 1, "later": True, "default_model": "é/b"}


def test_a_failed_write_keeps_the_old_settings(home, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    set_default_model("phi3")
    before = sorted(home.iterdir())
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(Error, match="No space"):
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


def test_writers_at_once_lose_nothing():
    shared = Setting("shared", [], lambda value: isinstance(value, list))
    own = [Setting(f"own {number}", None, lambda value: True) for number in range(12)]

    def write(number):
        own[number].set(number)
        shared.update(lambda numbers: [*numbers, number])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(12)))
    assert sorted(shared.get()) == [setting.get() for setting in own] == list(range(12))
