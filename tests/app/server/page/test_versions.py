"""Versions, edits, long conversations and other windows."""

from dataclasses import replace

from playwright.sync_api import expect
from support.browser import WINDOW, button, exchange, fall_behind, open_saved, send, transcript
from support.chats import add_turns, every_version, save, shown

from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import Message
from mlx_run.app.chat.store import History
from mlx_run.errors import ContextOverflowError


def start_editing(page, wording):
    page.locator(".user").first.hover()
    button(page, "Edit").first.click()
    page.get_by_role("textbox", name="Edit message").fill(wording)


def test_retry_and_edit_add_versions_with_the_turns_under_each(page, puppet):
    save("First", "One", "Second", "Two")
    page.set_viewport_size(WINDOW)
    open_saved(page)
    button(page, "Retry").last.click()
    stream = puppet.asked()
    assert [message["content"] for message in stream.messages] == ["First", "One", "Second"]
    stream.say("Deux").end()
    expect(page.locator(".versions")).to_have_text(["‹2/2›"])

    start_editing(page, "Premier")
    page.keyboard.press("Enter")
    puppet.asked()
    button(page, "Stop").click()
    expect(button(page, "Write a reply")).to_be_visible()
    expect(page.locator(".conversation .title")).to_have_text(["Premier"])
    button(page, "Previous version").click()
    expect(transcript(page)).to_have_text(["First", "One", "Second", "Deux"])
    button(page, "Previous version").last.click()
    expect(transcript(page)).to_have_text(["First", "One", "Second", "Two"])
    assert shown() == ["First", "One", "Second", "Two"]

    page.get_by_role("searchbox").fill("deux")
    page.keyboard.press("Enter")
    expect(transcript(page)).to_have_text(["First", "One", "Second", "Deux"])


def test_a_failed_edit_loses_neither_wording(page, puppet):
    exchange(page, puppet, "First", "One")
    puppet.refusal = ContextOverflowError("5,000 tokens do not fit 4,096.")
    page.keyboard.press("ArrowUp")
    page.keyboard.type(", reworded")
    page.keyboard.press("Enter")
    expect(page.locator(".problem")).to_contain_text("5,000 tokens")
    page.reload()
    expect(transcript(page)).to_have_text(["First, reworded"])
    expect(button(page, "Edit message")).to_be_visible()
    button(page, "Previous version").click()
    expect(transcript(page)).to_have_text(["First", "One"])
    expect(page.locator(".problem")).to_have_count(0)


def test_an_open_edit_outlives_a_reply_a_new_chat_and_a_reload(page, puppet):
    exchange(page, puppet, "First", "One")
    start_editing(page, "Half an edit")
    editor = page.get_by_role("textbox", name="Edit message")
    button(page, "Retry").click()
    puppet.asked().say("Uno").end()
    expect(page.locator(".assistant:not([aria-busy])")).to_contain_text("Uno")
    expect(editor).to_have_value("Half an edit")
    button(page, "New chat").click()
    open_saved(page)
    expect(editor).to_have_value("Half an edit")
    button(page, "Cancel").click()
    open_saved(page)
    expect(transcript(page)).to_have_text(["First", "Uno"])


def test_a_window_learns_of_turns_versions_and_deletion_elsewhere(server, page, puppet, visit):
    exchange(page, puppet, "First", "One")
    add_turns(History().get(1), "Terminal", "There")
    expect(transcript(page)).to_have_text(["First", "One", "Terminal", "There"])
    other = visit(server.page_url)
    send(other, "Other")
    stream = puppet.asked().say("Live")
    expect(page.locator("[aria-busy]")).to_contain_text("Live")
    add_turns(replace(History().get(1), tip=4), "Meanwhile", "Branch")
    stream.end()
    for window in (page, other):
        expect(transcript(window)).to_have_text(["First", "One", "Terminal", "There", "Other", "Live"])
        expect(window.locator(".versions")).to_have_text(["‹1/2›"])

    page.locator("#draft").fill("My draft")
    History().delete(1)
    expect(page.get_by_role("alert")).to_contain_text("has been deleted")
    expect(page.get_by_role("article")).to_have_count(0)
    expect(page.locator("#draft")).to_have_value("My draft")


def test_a_reply_that_grows_in_the_terminal_stays_unfolded_and_selected(page):
    chat = Chat(save("First", Message("assistant", "- a\n- One **two** three", "Hmm.")))
    open_saved(page)
    page.get_by_text("Reasoning").click()
    page.get_by_text("two").select_text()
    chat.put(replace(chat.conversation.messages[1], content="- a\n- One **two** three four"))
    expect(page.get_by_text("four")).to_be_visible()
    assert (page.evaluate("String(getSelection())"), page.get_by_text("Hmm.").is_visible()) == ("two", True)


def test_a_window_that_is_behind_makes_a_branch(page, puppet):
    exchange(page, puppet, "First", "One")
    fall_behind(page)
    add_turns(History().get(1), "Unseen", "There")
    send(page, "Second")
    stream = puppet.asked()
    assert [message["content"] for message in stream.messages] == ["First", "One", "Second"]
    stream.say("Two").end()
    expect(transcript(page)).to_have_text(["First", "One", "Second", "Two"])
    assert every_version() == ["First", "One", "Unseen", "There", "Second", "Two"]


def test_a_long_conversation_opens_at_its_end_and_grows_upwards(page):
    save(*(f"Message {number}" for number in range(60)))
    open_saved(page)
    expect(page.get_by_role("article")).to_have_count(40)
    expect(page.get_by_text("Message 59")).to_be_in_viewport()
    page.locator("#transcript").evaluate("box => box.scrollTo(0, 0)")
    expect(page.get_by_role("article")).to_have_count(60)
    expect(page.get_by_text("Message 20")).to_be_in_viewport()


def test_the_model_is_named_wherever_it_changes(page):
    save(*(each for model in "aabb" for each in ("Question", Message("assistant", "Reply", model=f"model-{model}"))))
    open_saved(page)
    names = page.get_by_text("model-")
    seen = names.evaluate_all("names => names.map(name => name.checkVisibility({opacityProperty: true}))")
    assert seen == [True, False, True, True]
