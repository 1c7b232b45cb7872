"""The page in a browser, with nothing standing in: the real server, the real store and a trained model."""

import re
import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from support.browser import send
from support.hostile import HOSTILE
from support.hub import empty_machine
from support.server import running_server, wait_until
from support.tiny import write_tiny

from mlx_run.app.api.model import Model
from mlx_run.app.chat.store import History

STORY = "Write a long story about a dragon."


@pytest.fixture(scope="module")
def trained(browser, trained_folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        machine = empty_machine(patch, tmp_path_factory.mktemp("machine"))
        write_tiny(machine / ".lmstudio/models/tests/random")
        (machine / "smol").symlink_to(trained_folder)
        with running_server(machine / "smol") as server:
            yield SimpleNamespace(server=server, history=History(), machine=machine)


@pytest.fixture
def page(trained, visit):
    page = visit(trained.server.page_url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_role("slider").press("Home")
    page.keyboard.press("Escape")
    return page


@pytest.fixture
def brake(monkeypatch):
    """The model runs only as many passes as `brake.passes` allows, so a test can act in mid-reply."""
    brake, step = SimpleNamespace(passes=10), Model.step

    def limited(model):
        if brake.passes <= 0:
            return time.sleep(0.005)
        brake.passes -= 1
        return step(model)

    monkeypatch.setattr(Model, "step", limited)
    return brake


def latest(history):
    return history.get(history.listings(limit=1)[0].id)


def wait_for_end(page):
    expect(page.get_by_role("button", name="Retry")).to_be_visible()


def test_a_chat_is_answered_saved_and_continued(trained, page):
    send(page, "What is the capital of France? Answer briefly.")
    wait_for_end(page)
    expect(page.get_by_role("article", name="Reply")).to_contain_text("Paris")
    expect(page.locator("#figures")).to_have_text(re.compile(r"[\d.]+ tokens/s · \d+ of 8,192 tokens used"))
    page.get_by_role("button", name="New chat").click()
    expect(page.get_by_role("article")).to_have_count(0)

    page.keyboard.press("ControlOrMeta+k")
    page.keyboard.type("paris")
    expect(page.locator(".conversation")).to_have_text([re.compile("capital of France.*Paris")])
    page.keyboard.press("Enter")
    expect(page.get_by_role("article")).to_have_count(2)
    send(page, "And of Italy?")
    expect(page.get_by_role("article").nth(3)).to_contain_text("Rome")
    wait_for_end(page)
    saved = latest(trained.history)
    assert [message.role for message in saved.messages] == ["user", "assistant"] * 2
    assert (saved.options, saved.model) == ({"temperature": 0}, str(trained.server.worker.pool.main.path))


def test_a_reply_streams_survives_a_reload_and_stops(trained, page, brake):
    send(page, STORY)
    reply = page.locator(".assistant > .markdown")
    expect(reply).to_have_text(re.compile(r"(\S+\s+){4}"))
    beginning = reply.inner_text().strip()
    page.reload()
    expect(reply).to_contain_text(beginning)
    wait_until(lambda: not brake.passes)
    brake.passes = 10
    expect(reply).to_have_text(re.compile(r"(\S+\s+){11}"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("article", name="Reply")).to_contain_text("Stopped")
    saved = latest(trained.history).messages[-1]
    assert saved.finish_reason == "cancelled"
    assert saved.content.split() == reply.inner_text().split()
    assert saved.content.startswith(beginning)


def test_switching_the_model_changes_who_answers(trained, page, brake, monkeypatch):
    empty_machine(monkeypatch, trained.machine)
    page.get_by_role("button", name="Model:").click()
    page.get_by_role("button", name=re.compile("^random.*fits")).click()
    send(page, "Hello")
    expect(page.locator(".assistant > .markdown")).to_be_attached()
    page.keyboard.press("Escape")
    expect(page.locator(".assistant .actions")).to_contain_text("random")
    assert "tests/random" in trained.server.worker.pool.loaded()


def test_hostile_text_stays_text(page, brake):
    send(page, HOSTILE)
    expect(page.locator(".assistant > .markdown")).to_be_visible()
    page.get_by_role("button", name="Show all").click()
    assert page.locator(".bubble p").text_content() == HOSTILE.rstrip()
    page.keyboard.press("Escape")
    wait_for_end(page)
    assert page.evaluate("window.owned") is None
