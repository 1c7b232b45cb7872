"""The native shell, run against stand-ins for AppKit and WebKit."""

import ctypes
import importlib
import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.cocoa import CLASSES, CONSTANTS, Cocoa, framework_of

from mlx_run.app.menubar import hotkey

PAGE = "http://127.0.0.1:8642/#secret=abc"
NATIVE = "mlx_run.app.menubar.native"


class Carbon:
    """Functions with C's calling convention, so that the arguments go through ctypes' own conversion."""

    def __init__(self):
        pair, pointer, number = ctypes.POINTER(ctypes.c_uint32 * 2), ctypes.c_void_p, ctypes.c_uint32
        self.status = 0
        self.GetApplicationEventTarget = ctypes.CFUNCTYPE(pointer)(lambda: 2**40)
        self.InstallEventHandler = ctypes.CFUNCTYPE(
            ctypes.c_int32, pointer, pointer, ctypes.c_ulong, pair, pointer, pointer
        )(self._install)
        self.RegisterEventHotKey = ctypes.CFUNCTYPE(
            ctypes.c_int32, number, number, ctypes.c_uint64, pointer, number, pointer
        )(self._register)

    def _install(self, target, handler, count, types, data, reference):
        self.installed = (target, count, *types.contents)
        self.press = lambda: ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(handler)(None, None, None)
        return 0

    def _register(self, key, modifiers, identity, target, options, reference):
        self.registered = (key, modifiers, target, reference is not None)
        return self.status


@pytest.fixture
def mac(monkeypatch):
    cocoa, carbon = Cocoa(), Carbon()
    for name, module in cocoa.modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(hotkey, "ctypes", SimpleNamespace(CDLL=lambda path: carbon))
    cocoa.native, cocoa.carbon = importlib.import_module(NATIVE), carbon
    monkeypatch.setattr(cocoa.native, "os", SimpleNamespace(_exit=sys.exit))
    yield cocoa
    del sys.modules[NATIVE]


@pytest.fixture
def delegate(mac):
    return mac.native.Shell(PAGE).delegate


def order(mac, *keys):
    return [key for key, _ in mac.messages if key in keys]


def test_the_panel_shows_at_launch_after_the_app_is_activated(mac, delegate):
    assert mac.sent("NSApplication setActivationPolicy:") == [(CONSTANTS["NSApplicationActivationPolicyAccessory"],)]
    assert mac.sent("NSImage setTemplate:") == [(True,)]
    assert mac.sent("NSURL +URLWithString:") == [(PAGE,)]
    delegate.applicationDidFinishLaunching_(None)
    mac.later.pop()()
    steps = ["NSApplication activateIgnoringOtherApps:", "NSPanel makeKeyAndOrderFront:", "NSPanel makeFirstResponder:"]
    assert order(mac, *steps) == steps
    assert mac.sent("NSPanel setFrame:display:") == [(((802, 270), (420, 600)), True)]


def test_local_http_is_allowed_before_the_web_view_is_made(mac):
    entries = mac.answers["NSBundle infoDictionary"] = {}
    mac.native.Shell(PAGE)
    assert entries == {"NSAppTransportSecurity": {"NSAllowsLocalNetworking": True}}
    steps = ["NSBundle infoDictionary", "WKWebViewConfiguration init"]
    assert order(mac, *steps) == steps


def test_the_panel_shows_without_an_icon(mac, delegate):
    mac.answers["NSStatusBarButton window"] = None
    delegate.shell.show()
    assert mac.sent("NSPanel setFrame:display:") == [(((1014, 270), (420, 600)), True)]


def test_menus_paste_and_quit_and_every_action_has_a_taker(mac, delegate):
    keys = {action: key for _, action, key in mac.sent("NSMenu addItemWithTitle:action:keyEquivalent:") if action}
    assert (keys["paste:"], keys["copy:"], keys["terminate:"]) == ("v", "c", "q")
    standard = {"undo:", "redo:", "cut:", "copy:", "paste:", "selectAll:", "terminate:"}
    for action in keys.keys() - standard | set(*mac.sent("NSStatusBarButton setAction:")):
        getattr(delegate, action.replace(":", "_"))(None)
    assert len(mac.sent("NSWorkspace openURL:")) == len(mac.sent("NSPanel orderOut:")) == 1


def test_a_click_toggles_and_a_right_click_gives_the_menu(mac, delegate):
    steps = ["NSPanel makeKeyAndOrderFront:", "NSPanel orderOut:", "NSMenu +popUpContextMenu:withEvent:forView:"]
    delegate.iconClicked_(None)
    mac.answers |= {"NSPanel isVisible": True, "NSPanel isOnActiveSpace": True}
    delegate.iconClicked_(None)
    mac.answers["NSEvent type"] = CONSTANTS["NSEventTypeRightMouseUp"]
    delegate.iconClicked_(None)
    assert order(mac, *steps) == steps


def test_the_hotkey_toggles(mac, delegate):
    assert mac.carbon.installed == (2**40, 1, 0x6B657962, 5)
    assert mac.carbon.registered == (49, 1 << 12 | 1 << 11 | 1 << 8, 2**40, True)
    mac.carbon.press()
    mac.answers["NSPanel isKeyWindow"] = True
    mac.carbon.press()
    steps = ["NSPanel makeKeyAndOrderFront:", "NSPanel orderOut:"]
    assert order(mac, *steps) == steps


def test_a_hotkey_that_is_taken_is_harmless(mac, capsys):
    mac.carbon.status = -9878
    mac.native.Shell(PAGE).show()
    assert mac.sent("NSPanel makeKeyAndOrderFront:")
    assert "-9878" in capsys.readouterr().err


@pytest.mark.parametrize(("body", "effect"), [("hide", "NSPanel orderOut:"), ("quit", "NSApplication terminate:")])
def test_the_page_can_hide_and_quit(mac, delegate, body, effect):
    mac.answers["WKScriptMessage body"] = body
    delegate.userContentController_didReceiveScriptMessage_(None, mac.instance("WKScriptMessage"))
    assert mac.sent(effect) == [(None,)]


@pytest.mark.parametrize(
    ("address", "policy", "opened"), [(PAGE, 1, 0), ("https://a.invalid/", 0, 1), ("file:///a", 0, 0)]
)
def test_outside_links_go_to_the_browser(mac, delegate, address, policy, opened):
    mac.answers["NSURL absoluteString"] = address
    decisions = []
    action = mac.instance("WKNavigationAction")
    delegate.webView_decidePolicyForNavigationAction_decisionHandler_(None, action, decisions.append)
    assert (decisions, len(mac.sent("NSWorkspace openURL:"))) == ([policy], opened)


@pytest.mark.parametrize(("response", "files"), [(1, ["a.txt"]), (0, None)])
def test_the_file_picker_always_answers(mac, delegate, response, files):
    mac.answers |= {"NSOpenPanel runModal": response, "NSOpenPanel URLs": ["a.txt"]}
    answers = []
    delegate.webView_runOpenPanelWithParameters_initiatedByFrame_completionHandler_(None, None, None, answers.append)
    assert answers == [files]


def test_only_a_page_that_never_loaded_is_fatal(mac, delegate):
    error = mac.instance("NSError")
    with pytest.raises(SystemExit, match="1"):
        delegate.webView_didFailProvisionalNavigation_withError_(None, None, error)
    delegate.webView_didFinishNavigation_(None, None)
    delegate.webView_didFailProvisionalNavigation_withError_(None, None, error)
    delegate.webViewWebContentProcessDidTerminate_(delegate.shell.view)
    assert mac.sent("WKWebView reload") == [()]


def test_an_error_in_a_callback_ends_the_process(mac, delegate, capsys):
    mac.answers["NSScreen visibleFrame"] = None
    with pytest.raises(SystemExit, match="1"):
        delegate.iconClicked_(None)
    assert capsys.readouterr().err.startswith("The menu-bar panel failed: AttributeError")


def test_it_follows_the_launcher(mac, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{PAGE}\nshow\n"))
    threads = []
    monkeypatch.setattr(
        mac.native,
        "threading",
        SimpleNamespace(
            Thread=lambda target, args, daemon: SimpleNamespace(start=lambda: threads.append((target, args)))
        ),
    )
    mac.native.main()
    assert mac.messages[-1] == ("NSApplication run", ())
    [(follow, arguments)] = threads
    with pytest.raises(SystemExit, match="0"):
        follow(*arguments)
    mac.later.pop()()
    assert mac.sent("NSPanel makeKeyAndOrderFront:")


@pytest.mark.skipif(sys.platform != "darwin", reason="needs macOS's own frameworks")
def test_the_stand_ins_match_the_real_frameworks():
    for name, value in CONSTANTS.items():
        assert getattr(importlib.import_module(framework_of(name)), name) == value, name
    for name, selectors in CLASSES.items():
        real = getattr(importlib.import_module(framework_of(name)), name)
        for selector in selectors:
            responds = real.respondsToSelector_ if selector.startswith("+") else real.instancesRespondToSelector_
            assert responds(selector.removeprefix("+")), (name, selector)
    # PyObjC checks each of the delegate's methods against its selector as the class is made.
    subprocess.run([sys.executable, "-c", f"import {NATIVE}"], check=True)
