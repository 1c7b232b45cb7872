"""Keys, files and labels."""

import pytest
from playwright.sync_api import expect
from support.browser import WINDOW, send

from mlx_run.app.chat.conversation import Attachment

DROP = """([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    for (const type of ["dragenter", "drop"])
        document.body.dispatchEvent(new DragEvent(type, {dataTransfer, bubbles: true, cancelable: true}));
}"""


def test_enter_that_confirms_a_composition_does_not_send(page, puppet):
    draft = page.locator("#draft")
    draft.fill("日本")
    draft.dispatch_event("keydown", {"key": "Enter", "keyCode": 229, "isComposing": False})  # WebKit's
    draft.dispatch_event("keydown", {"key": "Enter", "keyCode": 13, "isComposing": True})
    draft.press("Shift+Enter")
    page.keyboard.insert_text("語")
    draft.press("Enter")
    assert puppet.asked().messages == [{"role": "user", "content": "日本\n語"}]


def test_a_draft_outlives_a_reload_and_a_busy_model(page, puppet):
    send(page, "First")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    send(page, "Second")
    page.reload()
    expect(page.locator("#draft")).to_have_value("Second")
    expect(page.locator(".bubble")).to_have_text(["First"])


def test_a_dropped_file_is_sent_as_the_terminal_sends_it(page, puppet):
    page.evaluate(DROP, ["my notes.md", list("\ufeffcafé\r\n```\r\n".encode())])
    expect(page.get_by_role("list", name="Attached files")).to_have_text("my notes.md")
    send(page, "Summarise")
    assert puppet.asked().messages[0]["content"] == str(Attachment("my notes.md", "café\n```\n")) + "\n\nSummarise"
    expect(page.locator(".bubble")).to_have_text("my notes.md Summarise", use_inner_text=True)
    expect(page.locator("#attachments li")).to_have_count(0)


def test_files_that_are_not_small_utf8_are_refused_by_name(page):
    page.locator("#draft").fill("My draft")
    refusals = {
        "is UTF-16": "café".encode("utf-16"),
        "is not UTF-8": "café".encode("latin-1"),
        "is an image": b"\x89PNG\0",
        "is over the limit of 1 MiB": b"a" * (2**20 + 1),
    }
    for words, content in refusals.items():
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Attach a text file").click()
        chooser.value.set_files({"name": "<b>.txt", "mimeType": "text/plain", "buffer": content})
        expect(page.get_by_role("alert")).to_contain_text(f"<b>.txt {words}")
    expect(page.locator("#draft")).to_have_value("My draft")
    expect(page.locator("#attachments li")).to_have_count(0)


def test_escape_closes_one_thing_at_a_time_and_then_hides_the_panel(page):
    page.add_init_script("told = []; webkit = {messageHandlers: {panel: {postMessage: (body) => told.push(body)}}}")
    page.reload()
    expect(page.locator("#draft")).to_be_focused()
    for keys, shown in {"k": "#sidebar", "Shift+m": "#models", ",": "#settings"}.items():
        page.keyboard.press(f"ControlOrMeta+{keys}")
        expect(page.locator(shown)).to_be_visible()
        page.keyboard.press("Escape")
        expect(page.locator(shown)).to_be_hidden()
        expect(page.locator("#draft")).to_be_focused()
    page.locator("#draft").dispatch_event("keydown", {"key": "Escape", "keyCode": 229})
    assert page.evaluate("told") == []
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Settings").click()
    page.get_by_role("button", name="Quit").click()
    assert page.evaluate("told") == ["hide", "quit"]


@pytest.mark.parametrize("size", [{"width": 340, "height": 360}, WINDOW], ids=["smallest panel", "window"])
def test_every_control_has_a_name_and_nothing_overflows(page, puppet, size):
    page.set_viewport_size(size)
    send(page, "word" * 100)
    puppet.asked().say(f"{'long' * 100}\n\n```\n{'wide ' * 100}\n```\n\n{'a|' * 60}\n{'-|' * 60}").end()
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    assert page.evaluate("[document.body, transcript].every((box) => box.scrollWidth <= box.clientWidth)")
    session = page.context.new_cdp_session(page)
    for keys in ("Escape", "ControlOrMeta+k", "ControlOrMeta+,"):
        page.keyboard.press(keys)
        nodes = [node for node in session.send("Accessibility.getFullAXTree")["nodes"] if not node["ignored"]]
        controls = [node for node in nodes if node["role"]["value"] in ("button", "textbox", "searchbox", "slider")]
        assert controls
        assert all(node["name"]["value"] for node in controls)


def test_without_the_secret_the_page_says_what_to_do(server, visit):
    page = visit(f"{server.url}/")
    expect(page.get_by_role("alert")).to_contain_text("Open the whole address")
    page.goto(server.page_url)
    expect(page.get_by_text("Ask anything")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_empty()
    assert server.page_url.partition("=")[2] not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
