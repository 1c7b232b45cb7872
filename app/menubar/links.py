"""What the panel does with an address that its web view wants to open."""

from typing import Literal


def destination(address: str, page: str) -> Literal["panel", "browser", "nowhere"]:
    """Only the chat page loads in the panel, and no link can open a file or another app's scheme."""
    if address.partition("#")[0] == page.partition("#")[0]:
        return "panel"
    return "browser" if address.lower().startswith(("http://", "https://", "mailto:")) else "nowhere"
