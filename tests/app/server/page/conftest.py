from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from support.browser import Tabs, chromium_path, missing, running_chromium
from support.hub import empty_machine
from support.puppet import Puppet
from support.server import client_for, running_server
from support.tiny import write_tiny

from mlx_run.app.server.web.secret import page_secret

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    """Not for the whole session: Playwright keeps an event loop running, which other tests could not use."""
    if not chromium_path():
        missing("needs chromium on the PATH")
    with running_chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def tabs(browser):
    return Tabs(browser)


@pytest.fixture
def visit(tabs):
    yield tabs.open
    assert not tabs.finish()


@pytest.fixture
def altered_browser(tabs):
    """For a test that changes the clock or adds a script, which cannot be undone."""
    tabs.is_spent = True


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return empty_machine(monkeypatch, tmp_path)


@pytest.fixture
def puppet(monkeypatch, machine):
    """It stands in for the one installed model."""
    write_tiny(machine / ".lmstudio/models/tests/puppet")
    puppet = Puppet()
    monkeypatch.setattr("mlx_run.app.server.work.pool.load", lambda *_, **__: puppet)
    return puppet


@pytest.fixture
def server(puppet):
    with ExitStack() as stack:
        server = stack.enter_context(running_server())
        puppet.stop_server = stack.close
        yield server


@pytest.fixture
def page(server, visit):
    return visit(server.page_url)


@pytest.fixture
def client(server):
    headers = {"Authorization": f"Bearer {page_secret()}"}
    with client_for(server, headers=headers) as client:
        client.base_url = f"{server.url}/app"
        yield client
