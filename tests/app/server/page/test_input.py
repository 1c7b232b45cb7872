"""Keys, files and labels."""

import pytest
from playwright.sync_api import expect
from support.browser import WINDOW, button, exchange, open_saved, send
from support.chats import save
from support.server import wait_until

from mlx_run.app.chat.conversation import Attachment
from mlx_run.app.chat.defaults import new_conversation
from mlx_run.app.chat.store import History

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
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach a text file").click()
    files = [{"name": "<b>.txt", "mimeType": "text/plain", "buffer": content} for content in refusals.values()]
    chooser.value.set_files(files)
    for words in reversed(refusals):
        expect(page.get_by_role("alert")).to_contain_text(f"<b>.txt {words}")
    expect(page.locator("#draft")).to_have_value("My draft")
    expect(page.locator("#attachments li")).to_have_count(0)


def test_escape_closes_one_thing_at_a_time_and_then_hides_the_panel(page, altered_browser):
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
    session.detach()


def test_without_the_secret_the_page_says_what_to_do(server, visit):
    page = visit(f"{server.url}/")
    expect(page.get_by_role("alert")).to_contain_text("Open the whole address")
    page.goto(server.page_url)
    expect(page.get_by_text("Ask anything")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_empty()
    assert server.page_url.partition("=")[2] not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_return_waits_for_an_upload_and_text_is_never_taken_for_a_file(page, puppet):
    held = []
    page.route("**/app/attachments*", lambda route: held.append(route))
    with page.expect_request("**/app/attachments*"):
        page.evaluate(DROP, ["a.txt", list(b"attached")])
    send(page, "b.txt:\n```\ntyped\n```")
    wait_until(lambda: page.evaluate("1") and held)
    held[0].continue_()
    expect(page.locator(".bubble .file")).to_have_text(["a.txtattached"])
    assert "attached" in puppet.asked().messages[0]["content"]


def test_a_system_prompt_that_is_being_typed_outlives_a_reload(page, puppet):
    for _ in ("a new chat", "a saved one"):
        button(page, "Settings").click()
        page.locator("#system").press("End")
        page.keyboard.type("Be brief.")
        typed = page.locator("#system").input_value()
        page.reload()
        expect(page.locator("#system")).to_have_value(typed)
        exchange(page, puppet, "Hello", typed)
        assert History().get(1).system == typed


def test_defaults_are_carried_over_and_change_only_when_asked(server, page, puppet, visit):
    def defaults():
        return new_conversation().system, new_conversation().options

    page.evaluate("""localStorage["mlx-run.settings"] = '{"system": "Held", "temperature": 0.2}'""")
    save("Old", "Chat")
    open_saved(page)
    assert defaults() == ("Held", {"temperature": 0.2})
    button(page, "Settings").click()
    page.get_by_role("slider").fill("1.5")
    wait_until(lambda: page.evaluate("1") and History().get(1).options == {"temperature": 1.5})
    other = visit(server.page_url)
    button(other, "New chat").click()
    expect(other.locator("#system")).to_have_value("Held")

    page.locator("#system").fill("Chosen")
    button(page, "Use for new chats").click()
    expect(other.locator("#system")).to_have_value("Chosen")
    other.reload()
    send(other, "Hello")
    assert (puppet.asked().options, defaults()) == ({"temperature": 1.5}, ("Chosen", {"temperature": 1.5}))


def test_held_defaults_that_cannot_be_saved_stay_and_do_not_stop_the_page(page, home):
    (home / "settings.lock").mkdir()
    page.evaluate("""localStorage["mlx-run.settings"] = '{"system": "Held", "temperature": null}'""")
    save("Old", "Chat")
    open_saved(page)
    assert "Held" in page.evaluate("localStorage['mlx-run.settings']")
    button(page, "New chat").click()
    expect(page.locator("#system")).to_have_value("Held")


# The lowest contrast of muted text and placeholders over each of the page's surfaces, bare and under each fill.
LOWEST_CONTRAST = """() => {
    const style = getComputedStyle(document.documentElement);
    const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
    const luminance = (names, alpha = 1) => {
        for (const name of names) {
            canvas.globalAlpha = name === "faint" ? alpha : 1;
            canvas.fillStyle = style.getPropertyValue(`--${name}`);
            canvas.fillRect(0, 0, 1, 1);
        }
        const linear = (value) => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
        const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => linear(byte / 255));
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
    };
    const alpha = +getComputedStyle(draft, "::placeholder").opacity;
    const grounds = ["page", "side", "raised"].flatMap((name) => [[name], [name, "fill"], [name, "strong-fill"]]);
    const ratios = grounds.map((ground) => luminance([...ground, "faint"], alpha) / luminance(ground));
    return Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


def test_muted_text_has_enough_contrast(page):
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(LOWEST_CONTRAST) >= 4.5, scheme
