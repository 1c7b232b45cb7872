"""Where the panel goes, in AppKit's screen coordinates: points, with y running upwards."""

from typing import NamedTuple

PANEL_SIZE = (420.0, 600.0)
MARGIN = 6.0


class Rect(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def place_panel(icon: Rect | None, screen: Rect, size: tuple[float, float]) -> Rect:
    """Centred under the icon and wholly inside `screen`, the area clear of the menu bar and the Dock.

    An icon that is hidden or not yet laid out is reported somewhere outside the menu bar: then the top right corner.
    """
    width, height = min(size[0], screen.width - 2 * MARGIN), min(size[1], screen.height - 2 * MARGIN)
    top, right = screen.y + screen.height, screen.x + screen.width
    x = right - MARGIN - width
    if icon and icon.x >= screen.x and icon.y > top - screen.height / 2:
        x = max(screen.x + MARGIN, min(x, icon.x + (icon.width - width) / 2))
        top = min(top, icon.y)  # A menu bar that hides itself is inside the screen's area.
    return Rect(x, max(screen.y + MARGIN, top - MARGIN - height), width, height)
