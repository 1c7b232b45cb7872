"""The WebKit that is installed on this machine, through WebDriver: Safari on a Mac, and WebKitGTK elsewhere."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from selenium import webdriver

PROGRAMS = ["safaridriver"] if sys.platform == "darwin" else ["WebKitWebDriver", "Xvfb"]


def has_webkit():
    """Safari must first be allowed to be driven, and then opens windows, so there it is asked for by name."""
    return all(map(shutil.which, PROGRAMS)) and (sys.platform != "darwin" or "TEST_IN_SAFARI" in os.environ)


@contextmanager
def running_webkit():
    driver = shutil.which(PROGRAMS[0])
    with ExitStack() as stack:
        if sys.platform == "darwin":
            yield stack.enter_context(webdriver.Safari(service=webdriver.SafariService(driver)))
            return
        screen = stack.enter_context(subprocess.Popen(["Xvfb", "-displayfd", "1"], stdout=subprocess.PIPE, text=True))
        stack.callback(screen.terminate)
        variables = os.environ | {"DISPLAY": f":{screen.stdout.readline().strip()}", "GDK_BACKEND": "x11"}
        service = webdriver.WebKitGTKService(driver, env=variables)
        yield stack.enter_context(webdriver.WebKitGTK(service=service))
