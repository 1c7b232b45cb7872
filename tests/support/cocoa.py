"""Stand-ins for PyObjC's modules, which answer only to what the macOS SDK's headers declare.

On a Mac, tests/app/menubar/test_native.py checks these tables against the real frameworks.
"""

from types import SimpleNamespace

# Class -> selector -> the class of its result. "+" marks a class method.
CLASSES = {
    "NSApplication": {
        "+sharedApplication": "NSApplication",
        "currentEvent": "NSEvent",
        **dict.fromkeys(["setActivationPolicy:", "setDelegate:", "setMainMenu:", "activateIgnoringOtherApps:"]),
        **dict.fromkeys(["hide:", "unhide:", "terminate:", "run"]),
    },
    "NSEvent": {"type": None},
    "NSMenu": {
        "initWithTitle:": "NSMenu",
        "addItemWithTitle:action:keyEquivalent:": "NSMenuItem",
        "+popUpContextMenu:withEvent:forView:": None,
    },
    "NSMenuItem": {"setSubmenu:": None},
    "NSStatusBar": {"+systemStatusBar": "NSStatusBar", "statusItemWithLength:": "NSStatusItem"},
    "NSStatusItem": {"button": "NSStatusBarButton"},
    "NSStatusBarButton": {
        "window": "NSWindow",
        **dict.fromkeys(["setImage:", "setTarget:", "setAction:", "sendActionOn:"]),
    },
    "NSButton": {"setHidden:": None},
    "NSImage": {"+imageWithSystemSymbolName:accessibilityDescription:": "NSImage", "setTemplate:": None},
    "NSScreen": {"+mainScreen": "NSScreen", "visibleFrame": None},
    "NSWindow": {"screen": "NSScreen", "frame": None},
    "NSPanel": {
        "initWithContentRect:styleMask:backing:defer:": "NSPanel",
        "standardWindowButton:": "NSButton",
        **dict.fromkeys(["setTitle:", "setTitleVisibility:", "setTitlebarAppearsTransparent:", "setLevel:"]),
        **dict.fromkeys(["setHidesOnDeactivate:", "setCollectionBehavior:", "setContentMinSize:", "setContentView:"]),
        **dict.fromkeys(["frame", "setFrame:display:", "makeKeyAndOrderFront:", "makeFirstResponder:", "orderOut:"]),
        **dict.fromkeys(["isKeyWindow", "isVisible", "isOnActiveSpace"]),
    },
    "NSOpenPanel": {"+openPanel": "NSOpenPanel", **dict.fromkeys(["setAllowsMultipleSelection:", "runModal", "URLs"])},
    "NSWorkspace": {"+sharedWorkspace": "NSWorkspace", "openURL:": None},
    "NSURL": {"+URLWithString:": "NSURL", "absoluteString": None},
    "NSURLRequest": {"+requestWithURL:": "NSURLRequest", "URL": "NSURL"},
    "NSBundle": {"+mainBundle": "NSBundle", "infoDictionary": None, "localizedInfoDictionary": None},
    "NSError": {"localizedDescription": None},
    "WKWebViewConfiguration": {
        "init": "WKWebViewConfiguration",
        "preferences": "WKPreferences",
        "userContentController": "WKUserContentController",
    },
    "WKPreferences": {"setTabFocusesLinks:": None},
    "WKUserContentController": {"addScriptMessageHandler:name:": None},
    "WKWebView": {
        "initWithFrame:configuration:": "WKWebView",
        **dict.fromkeys(["setNavigationDelegate:", "setUIDelegate:", "loadRequest:", "reload"]),
    },
    "WKNavigationAction": {"request": "NSURLRequest"},
    "WKScriptMessage": {"body": None},
}
CONSTANTS = {
    "NSApplicationActivationPolicyAccessory": 1,
    "NSBackingStoreBuffered": 2,
    "NSEventMaskLeftMouseUp": 1 << 2,
    "NSEventMaskRightMouseUp": 1 << 4,
    "NSEventTypeRightMouseUp": 4,
    "NSFloatingWindowLevel": 3,
    "NSModalResponseOK": 1,
    "NSSquareStatusItemLength": -2,
    "NSWindowCloseButton": 0,
    "NSWindowMiniaturizeButton": 1,
    "NSWindowZoomButton": 2,
    "NSWindowCollectionBehaviorMoveToActiveSpace": 1 << 1,
    "NSWindowCollectionBehaviorFullScreenAuxiliary": 1 << 8,
    "NSWindowStyleMaskTitled": 1 << 0,
    "NSWindowStyleMaskResizable": 1 << 3,
    "NSWindowStyleMaskNonactivatingPanel": 1 << 7,
    "NSWindowStyleMaskFullSizeContentView": 1 << 15,
    "NSWindowTitleHidden": 1,
    "WKNavigationActionPolicyCancel": 0,
    "WKNavigationActionPolicyAllow": 1,
}


def framework_of(name):
    if name.startswith("WK"):
        return "WebKit"
    return "Foundation" if name.startswith(("NSURL", "NSError", "NSBundle")) else "AppKit"


def rect(x, y, width, height):
    return SimpleNamespace(origin=SimpleNamespace(x=x, y=y), size=SimpleNamespace(width=width, height=height))


class NSObject:
    @classmethod
    def alloc(cls):
        return cls()

    def init(self):
        return self


class Cocoa:
    """Records each message as ("Class selector", arguments). `answers` gives results under the same keys."""

    def __init__(self):
        self.messages = []
        self.answers = {
            "NSWindow frame": rect(1000, 876, 24, 24),
            "NSScreen visibleFrame": rect(0, 0, 1440, 876),
            "NSPanel frame": rect(0, 0, 420, 600),
        }
        self.later = []
        helper = SimpleNamespace(
            callAfter=self.later.append, callLater=lambda delay, function: self.later.append(function)
        )
        self.modules = {name: SimpleNamespace() for name in ("AppKit", "Foundation", "WebKit")}
        self.modules["PyObjCTools"] = SimpleNamespace(AppHelper=helper)
        self.modules["Foundation"].NSObject = NSObject
        for name, value in (CONSTANTS | {name: Receiver(self, name, "+") for name in CLASSES}).items():
            setattr(self.modules[framework_of(name)], name, value)

    def instance(self, name):
        return Receiver(self, name)

    def sent(self, key):
        return [arguments for each, arguments in self.messages if each == key]


class Receiver:
    def __init__(self, cocoa, name, prefix=""):
        self._cocoa, self._name, self._prefix = cocoa, name, prefix

    def alloc(self):
        return self._cocoa.instance(self._name)

    def __getattr__(self, method):
        selector = self._prefix + method.replace("_", ":")
        if selector not in CLASSES[self._name]:
            raise AttributeError(f"{self._name} does not respond to {selector}")

        def send(*arguments):
            assert len(arguments) == selector.count(":"), selector
            key, result = f"{self._name} {selector}", CLASSES[self._name][selector]
            self._cocoa.messages.append((key, arguments))
            return self._cocoa.answers.get(key, result and self._cocoa.instance(result))

        return send
