"""The page's main paths in WebKit, which the panel uses. A scripted model's tokens go through the real parser."""

import math
import re
import time
from itertools import accumulate
from types import SimpleNamespace

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait
from support.browser import PANEL, missing
from support.chats import every_version, shown
from support.server import running_server, wait_until
from support.webkit import PROGRAMS, has_webkit, running_webkit

from mlx_run.app.api.model import Model
from mlx_run.app.chat.store import History

pytestmark = pytest.mark.filterwarnings("ignore:setting remote_server_addr")  # Selenium's own call

FINISHED = ".bubble p, .assistant:not([aria-busy]) > .markdown"
WATCH_FOR_FAULTS = """
window.faults = [];
for (const type of ["error", "unhandledrejection", "securitypolicyviolation"])
    addEventListener(type, (event) => faults.push(`${type}: ${event.message ?? event.reason ?? event.blockedURI}`));
"""
DROP = """
const dataTransfer = new DataTransfer();
dataTransfer.items.add(new File(["café"], "notes.txt"));
document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
"""


class Page:
    def __init__(self, driver):
        self.driver = driver

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent.trim())"
        return self.driver.execute_script(script, selector)

    def sees(self, selector, *texts):
        wait_until(lambda: self.texts(selector) == [*texts] or self.texts("#alert p"))
        assert (self.texts(selector), self.texts("#alert p")) == ([*texts], [])

    def find(self, selector):
        return WebDriverWait(self.driver, 60, 0.05).until(lambda driver: driver.find_element("css selector", selector))

    def click(self, selector):
        ActionChains(self.driver, duration=0).move_to_element(self.find(selector)).perform()
        self.find(selector).click()

    def load(self, address=None):
        self.driver.get(address) if address else self.driver.refresh()
        self.driver.execute_script(WATCH_FOR_FAULTS)


@pytest.fixture
def pace(monkeypatch):
    """A reply waits once it has `pace.tokens`."""
    pace, stream_chat, step = SimpleNamespace(tokens=0, stream=None), Model.stream_chat, Model.step

    def started(model, messages, **options):
        pace.stream = stream_chat(model, messages, draft=False, **options)
        return pace.stream

    def limited(model):
        return step(model) if pace.stream.reply.stats.reply_tokens < pace.tokens else time.sleep(0.01)

    monkeypatch.setattr(Model, "stream_chat", started)
    monkeypatch.setattr(Model, "step", limited)
    return pace


def test_a_chat_with_reasoning_versions_a_file_settings_and_a_deletion(tiny, script, pace, machine):
    if not has_webkit():
        missing(f"needs {' and '.join(PROGRAMS)}; on a Mac, `safaridriver --enable` and TEST_IN_SAFARI=1")
    parts = ["<think>Let me **see**.", "</think>```python\nx = 1\n", "y = 2\n", "```\nNever written."]
    reasoning, first_line, second_line, _ = map(script.say, accumulate(parts))
    with running_server(tiny) as server, running_webkit() as driver:
        driver.set_window_size(PANEL["width"], PANEL["height"] + 100)
        page = Page(driver)
        page.load(server.page_url)
        page.sees("#model-name", "tiny")
        page.click("#open-settings")
        page.find("#system").send_keys("Be brief.", Keys.ESCAPE)
        driver.execute_script(DROP)
        page.sees("#attachments li", "notes.txt")
        page.find("#draft").send_keys("Hello", Keys.ENTER)

        pace.tokens = reasoning
        page.sees(".reasoning:not([hidden]) summary", "Thinking…")
        assert re.findall(r"(?s)(?:system|user)\n(.*?)<\|im_end", script.prompts[0]) == [
            "Be brief.",
            "notes.txt:\n```\ncafé\n```\n\nHello",
        ]
        page.click(".reasoning summary")
        page.sees(".reasoning[open] strong", "see")
        pace.tokens = first_line
        page.sees("[aria-busy] code", "x = 1")
        page.click("[aria-label='Copy code']")
        page.sees("#announcement", "Copied")
        assert driver.execute_script("return faults") == []
        page.load()
        pace.tokens = second_line
        page.sees("[aria-busy] code", "x = 1\ny = 2")
        page.click("#stop")
        page.sees(".assistant .ending", "Stopped")
        assert History().get(1).messages[1].reasoning == "Let me **see**."

        pace.tokens = script.say("Second")
        page.click("[aria-label=Retry]")
        page.sees("[aria-busy] > .markdown", "Second")
        driver.execute_script("getSelection().selectAllChildren(document.querySelector('[aria-busy] p'))")
        pace.tokens = math.inf
        page.sees(FINISHED, "Hello", "Second")
        assert driver.execute_script("return String(getSelection())") == "Second"
        script.say("Third")
        page.click("[aria-label=Edit]")
        page.find(".editor textarea").send_keys(" again", Keys.ENTER)
        page.sees(FINISHED, "Hello again", "Third")
        page.click("[aria-label='Previous version']")
        page.sees(".versions", "‹1/2›", "‹2/2›")
        assert (shown(), len(every_version())) == (["Hello", "Second"], 5)
        assert driver.execute_script("return transcript.scrollWidth <= transcript.clientWidth")

        driver.set_window_size(1000, 700)
        page.sees(".conversation .title", "Hello")
        page.click(".conversation .title")
        page.click("[aria-label=Delete]")
        page.sees(FINISHED)
        page.click("#deleted button")
        page.sees(FINISHED, "Hello", "Second")
        page.click("#new-chat")
        page.sees(FINISHED)
        page.find("#search").send_keys("third", Keys.ENTER)
        page.sees(FINISHED, "Hello again", "Third")
        assert (len(History().listings()), driver.execute_script("return faults")) == (1, [])
