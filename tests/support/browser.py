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
