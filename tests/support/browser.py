"""The Chromium that is installed on this machine, driven by Playwright. No browser is ever downloaded."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

PANEL = {"width": 420, "height": 600}
WINDOW = {"width": 1100, "height": 720}
NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
FLAGS = ("gpu", "quic", "background-networking", "component-update", "sync")


def missing(reason):
    (pytest.fail if "CI_REQUIRE_TOOLS" in os.environ else pytest.skip)(reason)


def chromium_path():
    return next(filter(None, map(shutil.which, NAMES)), None)


@contextmanager
def running_chromium():
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in FLAGS)]
        browser = playwright.chromium.launch(executable_path=chromium_path(), args=arguments)
        yield browser
        browser.close()


class Tabs:
    """Starting a tab costs more than most tests do, so one is handed on. Each origin has a storage of its own."""

    def __init__(self, browser):
        self.is_spent = False
        self._browser, self._context, self._spare = browser, None, None
        self._origin, self._earlier_origins, self._faults = None, set(), []

    def open(self, address):
        self._origin = address.partition("#")[0]
        if self._origin in self._earlier_origins:
            self._discard()
        page, self._spare = self._spare or self._new_page(), None
        page.goto(address)
        expect(page.locator("#welcome:visible, .message, .problem").first).to_be_visible()
        return page

    def finish(self):
        """Returns what the pages threw, what broke their security policy, and what they asked of other servers."""
        self._earlier_origins.add(self._origin)
        if self.is_spent or not (self._context and self._context.pages):
            self._discard()
        else:
            self._spare, *others = self._context.pages
            for page in others:
                page.close()
            self._spare.goto("about:blank")
            self._spare.unroute_all()
            self._spare.set_viewport_size(PANEL)
            self._spare.emulate_media(color_scheme="light")
        faults, self._faults, self.is_spent = self._faults, [], False
        return faults

    def _discard(self):
        if self._context:
            self._context.close()
        self._context, self._spare, self._earlier_origins = None, None, set()

    def _new_page(self):
        permissions = ["clipboard-read", "clipboard-write"]
        self._context = self._context or self._browser.new_context(viewport=PANEL, permissions=permissions)
        page = self._context.new_page()
        page.on("pageerror", lambda error: self._faults.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and self._faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(self._origin) or self._faults.append(request.url))
        return page


def fall_behind(page):
    """The page hears no more news. It asks for it one request at a time, so none is under way once one has failed."""
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/app/state")):
        page.route("**/app/state", lambda route: route.abort())


def send(page, text):
    page.get_by_role("textbox", name="Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def exchange(page, puppet, question, answer):
    send(page, question)
    puppet.asked().say(answer).end()
    expect(page.locator(".assistant:last-child:not([aria-busy])")).to_contain_text(answer)


def transcript(page):
    """The text of the finished messages."""
    return page.locator(".bubble p, .assistant:not([aria-busy]) > .markdown")


def open_saved(page, conversation_id=1):
    page.evaluate("(id) => sessionStorage.setItem('mlx-run.conversation', id)", conversation_id)
    page.reload()
    expect(page.locator(".message").first).to_be_attached()
