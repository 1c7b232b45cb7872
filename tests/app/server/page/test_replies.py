"""Replies in the browser, with a puppet for a model."""

from contextlib import contextmanager

import httpx
from playwright.sync_api import expect
from support.browser import button, exchange, send, transcript
from support.chats import fill_the_disk
from support.chats import shown as saved
from support.hostile import HOSTILE
from support.server import running_server, wait_until

from mlx_run.app.chat.store import History
from mlx_run.app.exchange.options import Options
from mlx_run.errors import MemoryLimitError, NumericalError


@contextmanager
def watching_late(page):
    """The page's request to follow the reply reaches the server only once the reply is over."""
    page.route("**/conversations/1/reply", lambda _: None)
    yield
    expect(button(page, "Stop")).to_be_visible()
    address, _, secret = page.url.partition("#secret=")
    httpx.get(f"{address}app/conversations/1/reply", headers={"Authorization": f"Bearer {secret}"}, trust_env=False)
    page.unroute_all()


def test_hostile_markdown_does_nothing(page, puppet):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    send(page, "Hello")
    stream = puppet.asked().say(reasoning=HOSTILE).say(HOSTILE)
    active = page.locator("#messages .markdown :is(script, img, style, iframe, base, b, [onclick], [onmouseover])")
    expect(page.locator(".assistant > .markdown")).to_contain_text('<base href="/loaded">')
    expect(active).to_have_count(0)
    stream.end()
    expect(button(page, "Retry")).to_be_visible()
    expect(page.locator(".assistant > .markdown")).to_contain_text("<script>window.owned = 1</script>")
    expect(active).to_have_count(0)
    assert set(page.locator("#messages a").evaluate_all("links => links.map(link => link.protocol)")) == {"https:"}
    assert page.evaluate("window.owned") is None
    assert not [address for address in requests if "loaded" in address]


def test_reasoning_is_folded_and_long_code_streams_and_copies(page, puppet):
    code = "".join(f"x{number} = '<{number}>'\n" for number in range(200))
    send(page, "Hello")
    stream = puppet.asked().say(reasoning="Let me see.")
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thinking…").click()
    stream.say(f"```python\n{code}las")
    expect(page.locator("code .t-s1").last).to_contain_text("199")
    stream.say("t = '<b>'\n")
    expect(page.locator("code .plain")).to_have_text("last = '<b>'")
    stream.say("```\n").end()
    expect(button(page, "Retry")).to_be_attached()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    button(page, "Copy code").click()
    expect(page.locator("#announcement")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == f"{code}last = '<b>'"


def test_the_end_stays_in_view_until_the_user_scrolls_up(page, puppet):
    send(page, "Hello")
    stream = puppet.asked().say("Filler.\n\n" * 60 + "First end.\n\n")
    expect(page.get_by_text("First end.")).to_be_in_viewport()
    page.mouse.move(200, 200)
    page.mouse.wheel(0, -600)
    expect(button(page, "Scroll to the end")).to_be_visible()
    stream.say("Second end.")
    expect(page.get_by_text("Second end.")).to_be_attached()
    expect(page.get_by_text("Second end.")).not_to_be_in_viewport()
    button(page, "Scroll to the end").click()
    expect(page.get_by_text("Second end.")).to_be_in_viewport()


def test_a_reply_goes_on_with_no_page_open(server, page, puppet, visit):
    send(page, "Hello")
    stream = puppet.asked().say("Begun, ")
    expect(page.get_by_text("Begun,")).to_be_visible()
    page.close()
    stream.say("and ended.").end()
    wait_until(lambda: saved() == ["Hello", "Begun, and ended."])
    expect(visit(server.page_url).get_by_role("article", name="Reply")).to_contain_text("Begun, and ended.")


def test_a_reply_stays_in_its_own_chat(page, puppet):
    send(page, "First")
    first = puppet.asked().say("One")
    expect(page.get_by_text("One", exact=True)).to_be_visible()
    button(page, "New chat").click()
    first.say(" more")
    exchange(page, puppet, "Second", "Two")
    expect(page.get_by_role("article")).to_have_count(2)
    button(page, "Show conversations").click()
    button(page, "First").click()
    expect(page.get_by_role("article")).to_have_text(["First", "One more"], use_inner_text=True)
    expect(button(page, "Stop")).to_be_visible()


def test_a_greedy_model_samples_its_retry(page, puppet):
    puppet.defaults = Options(temperature=0)
    send(page, "First")
    (first := puppet.asked()).say("One").end()
    button(page, "Retry").click()
    assert (first.options, puppet.asked().options) == ({}, {"temperature": 0.7})


def test_a_retry_that_is_stopped_at_once_keeps_the_old_reply(page, puppet):
    exchange(page, puppet, "First", "One")
    button(page, "Retry").click()
    puppet.asked()
    button(page, "Stop").click()
    expect(page.get_by_role("article", name="Reply")).to_contain_text("One")


def test_failures_offer_a_way_on_and_keep_what_was_written(page, puppet):
    puppet.refusal = MemoryLimitError("It needs 20 GB, and 10 GB are free.")
    send(page, "Hello")
    expect(page.locator(".problem")).to_contain_text("It needs 20 GB")
    expect(button(page, "Choose a model")).to_be_visible()
    puppet.refusal = None
    button(page, "Try again").click()
    puppet.asked().say("Half").end(NumericalError("The logits are not finite."))
    expect(page.locator(".problem")).to_contain_text("not finite")
    assert saved() == ["Hello", "Half"]
    button(page, "Try again").click()
    puppet.asked().say("Whole").end()
    expect(page.locator(".assistant:not([aria-busy]) .markdown")).to_have_text(["Whole"])
    assert saved() == ["Hello", "Whole"]


def test_a_stopped_server_keeps_the_reply_and_the_draft(server, page, puppet):
    send(page, "Hello")
    puppet.asked().say("Half")
    expect(page.get_by_text("Half")).to_be_visible()
    puppet.stop_server()
    assert saved() == ["Hello", "Half"]
    expect(button(page, "Send")).to_be_visible()
    with page.expect_event("requestfailed", lambda request: request.method == "POST"):
        send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    expect(page.locator("#draft")).to_have_value("Still there?")
    with running_server(port=int(server.url.rpartition(":")[2])):
        page.get_by_role("alert").get_by_role("button", name="Try again").click()
        assert [message["content"] for message in puppet.asked().messages] == ["Hello", "Half", "Still there?"]
        expect(page.locator("#draft")).to_have_value("")


def test_settings_reach_the_model_and_notices_reach_the_user(page, puppet):
    page.keyboard.press("ControlOrMeta+,")
    page.keyboard.type("Be brief.")
    page.get_by_role("slider").fill("1.25")
    page.reload()
    expect(page.get_by_text("Ask anything")).to_be_visible()
    send(page, "Hello")
    stream = puppet.asked()
    assert (stream.messages[0], stream.options) == ({"role": "system", "content": "Be brief."}, {"temperature": 1.25})
    stream.reply.notices.append("Left out the 2 oldest messages.")
    stream.say("Hi").end()
    expect(page.locator(".assistant:not([aria-busy])")).to_contain_text("Left out the 2 oldest messages.")
    button(page, "Settings").click()
    button(page, "Use the model’s own temperature").click()
    wait_until(lambda: History().get(1).options == {})


def test_a_reply_that_ends_unwatched_keeps_its_notices(page, puppet):
    with watching_late(page):
        send(page, "Hello")
        stream = puppet.asked()
        stream.reply.notices.append("Left out the <b>2</b> oldest messages.")
        stream.say("Hi").end()
    notices = page.locator(".assistant:not([aria-busy]) .notice")
    expect(notices).to_have_text(["Left out the <b>2</b> oldest messages."])
    page.reload()
    expect(notices).to_have_text(["Left out the <b>2</b> oldest messages."])


def test_a_growing_reply_is_in_the_store(page, puppet):
    send(page, "Hello")
    stream = puppet.asked().say("Half")
    wait_until(lambda: saved() == ["Hello", "Half"])
    assert History().get(1).messages[1].finish_reason == "interrupted"
    stream.say(" more")
    wait_until(lambda: saved() == ["Hello", "Half more"])
    stream.end(NumericalError("Broken."))
    expect(page.locator(".assistant .ending")).to_have_text("Cut off")


def test_a_full_disk_costs_no_message(page, puppet, monkeypatch):
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        exchange(page, puppet, "First", "One")
        exchange(page, puppet, "Second", "Two")
        expect(page.locator(".problem")).to_contain_text("Not saved")
    expect(page.locator(".problem")).to_have_count(0)
    exchange(page, puppet, "Third", "Three")
    assert saved() == ["First", "One", "Second", "Two", "Third", "Three"]


def test_a_double_click_on_send_does_not_stop_the_reply(page, puppet):
    page.locator("#draft").fill("Hello")
    button(page, "Send").click()
    expect(button(page, "Stop")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    stream = puppet.asked().say("Still")
    expect(page.get_by_text("Still")).to_be_visible()
    stream.say(" going").end()
    expect(transcript(page)).to_have_text(["Hello", "Still going"])


def test_try_again_after_a_lost_answer_sends_the_message_once(page, puppet):
    for count, (question, answer) in enumerate([("First", "One"), ("Second", "Two")], 1):
        page.route("**/app/replies*", lambda route: (route.fetch(), route.abort()), times=1)
        send(page, question)
        expect(page.get_by_role("alert")).to_contain_text("not answering")
        puppet.asked().say(answer).end()
        wait_until(lambda: History().get(1).messages[-1].finish_reason == "stop")
        button(page, "Try again").click()
        expect(page.locator("#draft")).to_have_value("")
        assert [each.message_count for each in History().listings()] == [2 * count]
    expect(transcript(page)).to_have_text(["First", "One", "Second", "Two"])


def test_code_and_a_selection_can_be_copied_while_the_reply_streams(page, puppet):
    send(page, "Hello")
    stream = puppet.asked().say("Filler.\n\n" * 30 + "```\nfirst\n")
    expect(page.locator("code")).to_be_in_viewport()
    button(page, "Copy code").hover()
    page.mouse.down()
    stream.say("second\nthird\n```\n\nSome words")
    expect(page.get_by_text("Some words")).to_be_attached()
    page.mouse.up()
    expect(page.locator("#announcement")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "first\nsecond\nthird"
    page.get_by_text("Some words").select_text()
    stream.say(" and more.\n\nThe next paragraph is long enough to settle it.")
    expect(page.get_by_text("The next paragraph")).to_be_attached()
    assert page.evaluate("String(getSelection())").startswith("Some words")
    selected = page.evaluate("String(getSelection())")
    stream.end()
    expect(button(page, "Retry")).to_be_attached()
    assert page.evaluate("String(getSelection())") == selected


def test_unfolding_a_long_message_offers_the_way_back_to_the_end(page, puppet):
    exchange(page, puppet, "line\n" * 200, "One")
    button(page, "Show all").click()
    button(page, "Scroll to the end").click()
    expect(page.locator(".assistant")).to_be_in_viewport()
