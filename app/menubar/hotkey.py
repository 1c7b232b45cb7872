"""The global shortcut. Carbon's hot keys are the one kind that needs no permission, and PyObjC does not wrap them."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, byref, c_int32, c_uint32, c_ulong, c_void_p

NAME = "Control-Option-Command-Space"
_CARBON = "/System/Library/Frameworks/Carbon.framework/Carbon"
_SPACE = 0x31  # kVK_Space
_MODIFIERS = 0x1000 | 0x0800 | 0x0100  # controlKey | optionKey | cmdKey
_KEYBOARD = int.from_bytes(b"keyb")  # kEventClassKeyboard
_PRESSED = 5  # kEventHotKeyPressed

_Handler = ctypes.CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
_handlers: list[object] = []  # Carbon keeps only their addresses.


class _Pair(ctypes.Structure):
    """The layout of both EventTypeSpec and EventHotKeyID."""

    _fields_ = (("code", c_uint32), ("number", c_uint32))


def register(action: Callable[[], None]) -> None:
    """Calls `action` on the main thread at each press. Raises OSError if macOS refuses."""

    def pressed(*_: object) -> int:
        action()
        return 0

    carbon = ctypes.CDLL(_CARBON)
    carbon.GetApplicationEventTarget.restype = c_void_p
    carbon.InstallEventHandler.argtypes = (c_void_p, _Handler, c_ulong, POINTER(_Pair), c_void_p, c_void_p)
    carbon.RegisterEventHotKey.argtypes = (c_uint32, c_uint32, _Pair, c_void_p, c_uint32, POINTER(c_void_p))
    _handlers.append(_Handler(pressed))
    target = carbon.GetApplicationEventTarget()
    status = carbon.InstallEventHandler(target, _handlers[-1], 1, byref(_Pair(_KEYBOARD, _PRESSED)), None, None)
    identity = _Pair(int.from_bytes(b"mlxr"), 1)
    status = status or carbon.RegisterEventHotKey(_SPACE, _MODIFIERS, identity, target, 0, byref(c_void_p()))
    if status:
        raise OSError(f"Carbon error {status}")
