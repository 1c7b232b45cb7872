"""Saved conversations, the model picker and the first run."""

import re
import threading

import pytest
from playwright.sync_api import expect
from support.browser import WINDOW, send
from support.hub import running_hub, write
from support.server import running_server
from support.tiny import write_tiny

from mlx_run.app.chat.conversation import Conversation, Message
from mlx_run.app.chat.store import History
from mlx_run.app.library.catalog import STARTER
from mlx_run.app.library.transfer import Transfer
from mlx_run.app.server.page import conversations


def test_conversations_are_paged_searched_renamed_and_deleted(page, monkeypatch):
    monkeypatch.setattr(conversations, "PAGE_SIZE", 30)
    history = History()
    for number in range(35):
        history.append(Conversation(), Message("user", f"<i>Question {number}"), Message("assistant", f"kiwi{number}x"))
    page.set_viewport_size(WINDOW)
    titles = page.locator(".conversation .title")
    expect(titles).to_have_count(30)
    titles.last.evaluate("title => title.closest('.scroller').scrollTo(0, 1e5)")
    expect(titles).to_have_count(35)

    page.get_by_role("searchbox").fill("KIWI7x")
    expect(titles).to_have_text(["<i>Question 7kiwi7x"])
    for key in ("ArrowDown", "Tab", "Enter"):
        page.keyboard.press(key)
    page.keyboard.type("Fruit")
    page.keyboard.press("Enter")
    expect(titles).to_contain_text(["Fruit"])
    assert history.get(8).title == "Fruit"
    page.keyboard.press("Enter")
    expect(page.get_by_role("article", name="Reply")).to_contain_text("kiwi7x")

    for choice in ("Cancel", "Delete"):
        assert len(history.listings(limit=None)) == 35
        titles.hover()
        page.get_by_role("button", name="Delete").click()
        page.get_by_role("button", name=choice).click()
    expect(page.get_by_text("No results")).to_be_visible()
    expect(page.get_by_role("article")).to_have_count(0)
    assert len(history.listings(limit=None)) == 34


def test_a_conversation_deleted_elsewhere_costs_no_draft(page, puppet):
    send(page, "Hello")
    puppet.asked().say("Hi").end()
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    History().delete(1)
    send(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("has been deleted")
    page.reload()
    expect(page.get_by_text("Ask anything")).to_be_visible()
    expect(page.locator("#draft")).to_have_value("More")


def test_the_picker_shows_fit_and_why_a_model_cannot_run(page, machine, monkeypatch):
    write(machine / ".lmstudio/models/tests/broken/broken.gguf", b"<html>Not found</html>")
    write_tiny(machine / ".lmstudio/models/tests/other")
    monkeypatch.setattr("mlx_run.app.library.installed.memory_limit", lambda: 1)
    page.keyboard.press("ControlOrMeta+Shift+m")
    rows = page.get_by_role("list", name="On this computer").get_by_role("button")
    expect(rows).to_have_text(
        [re.compile("other.*Too large"), re.compile("puppet"), re.compile("broken.*web page|HTML")]
    )
    expect(rows.last).to_be_disabled()
    page.keyboard.press("ArrowUp")
    page.keyboard.press("Enter")
    page.reload()
    expect(page.locator("#model-name")).to_have_text("other")


@pytest.fixture
def hub(monkeypatch, machine):
    with running_hub(monkeypatch) as hub:
        files = write_tiny(machine / "published").iterdir()
        hub.repos[STARTER.ref] = {file.name: file.read_bytes() for file in files}
        yield hub


def test_a_first_run_downloads_a_model_and_chats(hub, visit, monkeypatch):
    released, run = threading.Event(), Transfer.run

    def held(transfer):
        for received in run(transfer):
            yield received
            while not released.wait(0.01):
                yield received

    monkeypatch.setattr(Transfer, "run", held)
    with running_server() as server:
        page = visit(server.page_url)
        welcome = page.locator("#welcome")
        expect(welcome.get_by_role("heading")).to_have_text("Welcome to mlx-run")
        send(page, "Hello")
        expect(page.get_by_role("dialog", name="Models")).to_be_visible()
        page.keyboard.press("Escape")
        assert not hub.requests

        hub.refusal = (429, {"Retry-After": 30}, "")
        welcome.get_by_role("button", name="Get starter").click()
        expect(welcome.get_by_role("alert")).to_contain_text("try again in 30 seconds")
        hub.refusal = None
        welcome.get_by_role("button", name="Retry starter").click()
        expect(welcome.locator(".amount")).to_have_text(re.compile(r"\d.* of \d"))
        welcome.get_by_role("button", name="Cancel starter").click()
        welcome.get_by_role("button", name="Get starter").click()
        expect(welcome.get_by_role("progressbar")).to_be_visible()
        page.reload()
        expect(welcome.get_by_role("progressbar")).to_be_visible()
        released.set()

        expect(page.locator("#model-name")).to_have_text("SmolLM2-360M-Instruct")
        page.locator("#draft").press("Enter")
        expect(page.locator(".bubble")).to_have_text("Hello")
        expect(page.locator(".assistant > .markdown")).to_be_attached()
