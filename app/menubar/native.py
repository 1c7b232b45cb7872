"""The status item and its panel: the only code that touches AppKit.

It is a process of its own, so that even an abort inside AppKit leaves the launcher alive to open the browser.
Standard input gives the page's address, then a line whenever the panel should show, and ends with the launcher.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import AppKit
import Foundation
import WebKit
from PyObjCTools import AppHelper

from mlx_run.app.menubar import hotkey
from mlx_run.app.menubar.links import destination
from mlx_run.app.menubar.placement import PANEL_SIZE, Rect, place_panel

# Title, action, key. An app without these items gets no Cmd-C or Cmd-V, even though its menu bar never shows.
EDIT_ITEMS = (
    ("Undo", "undo:", "z"),
    ("Redo", "redo:", "Z"),
    ("Cut", "cut:", "x"),
    ("Copy", "copy:", "c"),
    ("Paste", "paste:", "v"),
    ("Select All", "selectAll:", "a"),
)
APP_ITEMS = (("Open in Browser", "openInBrowser:", ""), ("Close", "closePanel:", "w"), ("Quit", "terminate:", "q"))


def give_up(reason: object) -> None:
    print(f"The menu-bar panel failed: {reason}", file=sys.stderr, flush=True)
    os._exit(1)


@contextmanager
def fatal_errors() -> Iterator[None]:
    """AppKit would log an exception from a callback and carry on with a dead panel."""
    try:
        yield
    except Exception as error:
        give_up(repr(error))


def _rect(frame: Any) -> Rect:
    return Rect(frame.origin.x, frame.origin.y, frame.size.width, frame.size.height)


def _menu(title: str, items: Iterable[tuple[str, str, str]]) -> Any:
    """Items have no target, so their actions go along the responder chain: web view, application, its delegate."""
    menu = AppKit.NSMenu.alloc().initWithTitle_(title)
    for item in items:
        menu.addItemWithTitle_action_keyEquivalent_(*item)
    return menu


def _main_menu() -> Any:
    bar = _menu("", ())
    for title, items in (("mlx-run", APP_ITEMS), ("Edit", EDIT_ITEMS)):
        bar.addItemWithTitle_action_keyEquivalent_(title, None, "").setSubmenu_(_menu(title, items))
    return bar


def _status_item(delegate: Any) -> Any:
    item = AppKit.NSStatusBar.systemStatusBar().statusItemWithLength_(AppKit.NSSquareStatusItemLength)
    icon = AppKit.NSImage.imageWithSystemSymbolName_accessibilityDescription_("text.bubble", "mlx-run")
    icon.setTemplate_(True)
    button = item.button()
    button.setImage_(icon)
    button.setTarget_(delegate)
    button.setAction_("iconClicked:")
    button.sendActionOn_(AppKit.NSEventMaskLeftMouseUp | AppKit.NSEventMaskRightMouseUp)
    return item


def _allow_local_http() -> None:
    """App Transport Security may refuse plain HTTP, and Python's bundle declares no exception."""
    bundle = Foundation.NSBundle.mainBundle()
    for entries in (bundle.infoDictionary(), bundle.localizedInfoDictionary()):
        with suppress(TypeError):  # It is missing, or cannot be changed: the page may load all the same.
            entries["NSAppTransportSecurity"] = {"NSAllowsLocalNetworking": True}


def _web_view(delegate: Any) -> Any:
    configuration = WebKit.WKWebViewConfiguration.alloc().init()
    configuration.preferences().setTabFocusesLinks_(True)  # Or Tab would pass over every button too.
    configuration.userContentController().addScriptMessageHandler_name_(delegate, "panel")
    view = WebKit.WKWebView.alloc().initWithFrame_configuration_(((0, 0), PANEL_SIZE), configuration)
    view.setNavigationDelegate_(delegate)
    view.setUIDelegate_(delegate)
    return view


def _panel(content: Any) -> Any:
    style = (
        AppKit.NSWindowStyleMaskTitled  # Without a title bar, even an unseen one, it could not take the keyboard.
        | AppKit.NSWindowStyleMaskFullSizeContentView
        | AppKit.NSWindowStyleMaskResizable
        | AppKit.NSWindowStyleMaskNonactivatingPanel  # Takes it even when macOS declines to activate the app.
    )
    panel = AppKit.NSPanel.alloc().initWithContentRect_styleMask_backing_defer_(
        ((0, 0), PANEL_SIZE), style, AppKit.NSBackingStoreBuffered, False
    )
    panel.setTitle_("mlx-run")
    panel.setTitleVisibility_(AppKit.NSWindowTitleHidden)
    panel.setTitlebarAppearsTransparent_(True)
    for button in (AppKit.NSWindowCloseButton, AppKit.NSWindowMiniaturizeButton, AppKit.NSWindowZoomButton):
        if control := panel.standardWindowButton_(button):
            control.setHidden_(True)
    panel.setLevel_(AppKit.NSFloatingWindowLevel)
    panel.setHidesOnDeactivate_(False)  # Or no file could be dragged in from the Finder.
    panel.setCollectionBehavior_(
        AppKit.NSWindowCollectionBehaviorMoveToActiveSpace | AppKit.NSWindowCollectionBehaviorFullScreenAuxiliary
    )
    panel.setContentMinSize_((340, 360))
    panel.setContentView_(content)
    return panel


def _open_in_browser(address: str) -> None:
    AppKit.NSWorkspace.sharedWorkspace().openURL_(Foundation.NSURL.URLWithString_(address))


class Shell:
    def __init__(self, address: str) -> None:
        self.address = address
        _allow_local_http()  # Before anything has read the setting.
        self.app = AppKit.NSApplication.sharedApplication()
        self.app.setActivationPolicy_(AppKit.NSApplicationActivationPolicyAccessory)
        self.delegate = MLXRunDelegate.alloc().init()  # Kept here: AppKit does not retain delegates and targets.
        self.delegate.shell = self
        self.app.setDelegate_(self.delegate)
        self.app.setMainMenu_(_main_menu())
        self.item = _status_item(self.delegate)
        self.view = _web_view(self.delegate)
        self.panel = _panel(self.view)
        self.has_loaded = False
        self.load()
        try:
            hotkey.register(lambda: self.hide() if self.panel.isKeyWindow() else self.show())
        except (OSError, AttributeError) as error:
            print(f"{hotkey.NAME} is not available ({error}): use the icon.", file=sys.stderr)

    def load(self) -> None:
        self.view.loadRequest_(Foundation.NSURLRequest.requestWithURL_(Foundation.NSURL.URLWithString_(self.address)))

    @fatal_errors()
    def show(self) -> None:
        icon = self.item.button().window()
        screen = (icon and icon.screen()) or AppKit.NSScreen.mainScreen()
        frame = place_panel(icon and _rect(icon.frame()), _rect(screen.visibleFrame()), _rect(self.panel.frame())[2:])
        self.panel.setFrame_display_((frame[:2], frame[2:]), True)
        self.app.unhide_(None)
        self.app.activateIgnoringOtherApps_(True)
        self.panel.makeKeyAndOrderFront_(None)
        self.panel.makeFirstResponder_(self.view)

    @fatal_errors()
    def hide(self) -> None:
        self.panel.orderOut_(None)
        self.app.hide_(None)  # Gives the keyboard back to the app that had it.

    @fatal_errors()
    def click(self) -> None:
        event = self.app.currentEvent()
        if event and event.type() == AppKit.NSEventTypeRightMouseUp:
            AppKit.NSMenu.popUpContextMenu_withEvent_forView_(_menu("", APP_ITEMS), event, self.item.button())
        elif self.panel.isVisible() and self.panel.isOnActiveSpace():
            self.hide()
        else:
            self.show()


class MLXRunDelegate(Foundation.NSObject):  # type: ignore[misc]
    """PyObjC makes a selector of each method, with a colon for each underscore."""

    shell: Shell

    def applicationDidFinishLaunching_(self, notification: Any) -> None:
        AppHelper.callLater(0.3, self.shell.show)  # By then the icon has its place, if it is ever to get one.

    def iconClicked_(self, sender: Any) -> None:
        self.shell.click()

    def closePanel_(self, sender: Any) -> None:
        self.shell.hide()

    def openInBrowser_(self, sender: Any) -> None:
        _open_in_browser(self.shell.address)

    def userContentController_didReceiveScriptMessage_(self, controller: Any, message: Any) -> None:
        """The page decides what Esc means, because it may first have a menu or an input method to close."""
        if message.body() == "hide":
            self.shell.hide()
        elif message.body() == "quit":
            self.shell.app.terminate_(None)

    def webView_decidePolicyForNavigationAction_decisionHandler_(
        self, view: Any, action: Any, decide: Callable[[int], None]
    ) -> None:
        """Also asked before a link opens a new window, so none is ever needed."""
        with fatal_errors():
            address = str(action.request().URL().absoluteString())
            place = destination(address, self.shell.address)
            decide(WebKit.WKNavigationActionPolicyAllow if place == "panel" else WebKit.WKNavigationActionPolicyCancel)
            if place == "browser":
                _open_in_browser(address)

    def webView_runOpenPanelWithParameters_initiatedByFrame_completionHandler_(
        self, view: Any, parameters: Any, frame: Any, complete: Callable[[Any], None]
    ) -> None:
        with fatal_errors():
            picker = AppKit.NSOpenPanel.openPanel()
            picker.setAllowsMultipleSelection_(True)
            complete(picker.URLs() if picker.runModal() == AppKit.NSModalResponseOK else None)

    def webView_didFinishNavigation_(self, view: Any, navigation: Any) -> None:
        self.shell.has_loaded = True

    def webView_didFailProvisionalNavigation_withError_(self, view: Any, navigation: Any, error: Any) -> None:
        if not self.shell.has_loaded:
            give_up(error.localizedDescription())

    def webViewWebContentProcessDidTerminate_(self, view: Any) -> None:
        """macOS ends a hidden page's process when memory runs short, as it may beside a large model."""
        view.reload()


def _follow_launcher(shell: Shell) -> None:
    for _ in sys.stdin:
        AppHelper.callAfter(shell.show)
    os._exit(0)


def main() -> None:
    with fatal_errors():
        shell = Shell(sys.stdin.readline().strip())
        threading.Thread(target=_follow_launcher, args=(shell,), daemon=True).start()
        shell.app.run()


if __name__ == "__main__":
    main()
