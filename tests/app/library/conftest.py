import pytest
from support.hub import empty_machine, running_hub


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return empty_machine(monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def hub(monkeypatch, machine):
    """Always running, so that no test can reach the real one."""
    with running_hub(monkeypatch) as running:
        yield running
