"""Saved conversations, the model picker and the first run."""

import re
import threading

import pytest
from playwright.sync_api import expect
from support.browser import WINDOW, button, exchange, fall_behind, open_saved, send
from support.chats import save, stored_bytes
from support.hub import running_hub, write
from support.server import running_server
from support.tiny import write_tiny

from mlx_run.app.chat.store import History
from mlx_run.app.library.catalog import STARTER
from mlx_run.app.library.transfer import Transfer
from mlx_run.app.server.page import conversations

FULL = {"message": "The disk is full."}


def test_conversations_are_paged_searched_renamed_and_deleted(page, monkeypatch):
    monkeypatch.setattr(conversations, "PAGE_SIZE", 30)
    history = History()
    for number in range(35):
        save(f"<i>Question {number}", f"kiwi{number}x")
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


def test_return_straight_after_typing_opens_what_was_searched_for(page):
    save("Wanted", "kiwi")
    save("Newer", "plum")
    page.keyboard.press("ControlOrMeta+k")
    expect(page.locator(".conversation")).to_have_count(2)
    page.get_by_role("searchbox").evaluate(
        """field => {
            field.value = "kiwi";
            field.dispatchEvent(new Event("input"));
            field.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter"}));
        }"""
    )
    expect(page.locator(".bubble")).to_have_text("Wanted")


def test_a_deletion_can_be_undone_for_ten_seconds(page, monkeypatch, altered_browser):
    monkeypatch.setattr(conversations, "UNDO_SECONDS", 3600)  # Only the page's clock is the test's.
    save("Other", "plum")
    save("Doomed", "kiwi")
    page.set_viewport_size(WINDOW)
    page.clock.install(time=0)
    open_saved(page, 2)
    page.clock.pause_at(3600)
    titles = page.locator(".conversation .title")
    for is_undone in (True, False):
        titles.first.hover()
        button(page, "Delete").first.click()
        expect(titles).to_have_text(["Other"])
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        expect(page.get_by_role("article")).to_have_count(0)
        assert b"kiwi" not in stored_bytes()
        page.clock.fast_forward(9900 if is_undone else 10_000)
        if is_undone:
            page.route("**/undelete", lambda route: route.fulfill(status=500, json={"error": FULL}), times=1)
            button(page, "Undo").click()
            expect(page.get_by_role("alert")).to_contain_text(FULL["message"])
            page.clock.fast_forward(60_000)
            button(page, "Undo").click()
            expect(titles).to_have_text(["Doomed", "Other"])
            expect(page.get_by_role("article", name="Reply")).to_contain_text("kiwi")
    expect(button(page, "Undo")).to_have_count(0)
    assert [listing.title for listing in History().listings()] == ["Other"]


def test_a_conversation_goes_on_with_its_own_model_or_says_that_it_cannot(page, puppet, machine, monkeypatch):
    def load(target, *_, **__):
        loaded.append(target.path)
        return puppet

    loaded, own = [], write_tiny(machine / "own")
    monkeypatch.setattr("mlx_run.app.server.work.pool.load", load)
    save("First", "One", model=str(own))
    open_saved(page)
    expect(page.locator("#model-name")).to_have_text("own")
    exchange(page, puppet, "Second", "Two")
    assert (loaded, History().get(1).model) == ([own], str(own))
    button(page, "New chat").click()
    expect(page.locator("#model-name")).to_have_text("puppet")

    for gone in (str(machine / "gone.gguf"), "tests/gone"):
        open_saved(page, save("First", "One", model=gone).id)
        send(page, "Second")
        expect(page.locator(".problem")).to_contain_text("no longer on this computer")
    assert loaded == [own]


def test_a_conversation_deleted_elsewhere_costs_no_draft(page, puppet):
    send(page, "Hello")
    puppet.asked().say("Hi").end()
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    fall_behind(page)
    History().delete(1)
    send(page, "More")
    expect(page.get_by_role("alert")).to_contain_text("has been deleted")
    page.unroute_all()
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
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog").get_by_role("button").first).not_to_be_focused()
        page.keyboard.press("Escape")
        assert not hub.requests

        hub.refusal = (429, {"Retry-After": 3000}, "")
        welcome.get_by_role("button", name="Get starter").click()
        expect(welcome.get_by_role("alert")).to_contain_text("try again in")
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


def test_a_download_is_cancelled_at_once_and_its_end_is_told_but_not_acted_on(hub, page, monkeypatch):
    released, run = threading.Event(), Transfer.run
    monkeypatch.setattr(Transfer, "run", lambda transfer: released.wait(60) and run(transfer))
    button(page, "Model: puppet").click()
    button(page, "Get starter").click()
    expect(page.locator("#suggested .amount")).to_have_text(re.compile(r"\d.* of \d"))
    button(page, "Cancel starter").click()
    expect(button(page, "Get starter")).to_be_enabled()

    hub.refusal = (403, {}, "")
    button(page, "Get starter").click()
    page.keyboard.press("Escape")
    expect(page.locator("footer")).to_contain_text("starter was not downloaded")
    hub.refusal = None
    released.set()
    button(page, "Try again").click()
    expect(page.locator("footer")).to_contain_text("SmolLM2-360M-Instruct is downloaded")
    expect(page.locator("#model-name")).to_have_text("puppet")
    button(page, "Use it").click()
    expect(page.locator("#model-name")).to_have_text("SmolLM2-360M-Instruct")
    expect(button(page, "Use it")).to_have_count(0)
