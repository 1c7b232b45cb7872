"""The Chromium that is installed on this machine, driven by Playwright. No browser is ever downloaded."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

PANEL = {"width": 420, "height": 600}
WINDOW = {"width": 1100, "height": 720}
NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
FLAGS = ("gpu", "quic", "background-networking", "component-update", "sync")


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
