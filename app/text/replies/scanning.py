"""Finds markers in text that arrives in pieces, in time that is linear in the text."""

from collections.abc import Iterable


class Scanner:
    """Passes text on up to the first marker, holding back only what may yet become one."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._held = ""

    def feed(self, text: str) -> tuple[str, str | None, str]:
        """The text before a marker, the marker if one is complete, and the text after it."""
        text, self._held = self._held + text, ""
        found = [(start + len(marker), start) for marker in self._markers if (start := text.find(marker)) >= 0]
        if found:
            end, start = min(found)  # the first to end, so that the cuts between tokens make no difference
            return text[:start], text[start:end], text[end:]
        safe = min((_unfinished_start(text, marker) for marker in self._markers), default=len(text))
        self._held = text[safe:]
        return text[:safe], None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished_start(text: str, marker: str) -> int:
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)


class Trimmer:
    """Passes text on without its trailing whitespace, which follows only if more text does."""

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        body = text.rstrip()
        passed = self.flush() + body if body else ""
        self._held.append(text[len(body) :])
        return passed

    def flush(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
