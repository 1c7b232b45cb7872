"""Notices, in a reply's bytes, the point from which a call's grammar applies."""

import re
from collections.abc import Mapping
from functools import lru_cache

from mlx_run.app.text.dialects.calls import heads
from mlx_run.app.text.dialects.dialect import GAP, Body, CallForm

_CALL_TAG = re.compile(r"[<\[].*(call|tool|action|func).*[>\]]", re.IGNORECASE)


class Openings:
    def __init__(self, meanings: Mapping[str, str], *, are_markers: bool = False) -> None:
        """Texts that open a call, each with the start of a call in the grammar that it stands for."""
        self._meanings = {text.encode(): meaning.encode() for text, meaning in meanings.items()}
        self._pattern = re.compile(b"|".join(map(re.escape, self._meanings)) or b"(?!)")
        texts = self._meanings if are_markers else ()
        self._beginnings = {text[:length]: text for text in texts for length in range(2, len(text))}
        self._beginning = re.compile(b"(%s)\\Z" % (b"|".join(map(re.escape, self._beginnings)) or b"(?!)"))
        self._longest = max(map(len, self._beginnings), default=0)

    def call_in(self, text: bytes) -> bytes | None:
        """The call so far, if one has opened."""
        found = self._pattern.search(text)
        return self._meanings[found[0]] + text[found.end() :] if found else None

    def unfinished(self, text: bytes) -> tuple[bytes, bytes] | None:
        """If `text` ends inside a marker: the call so far, and what the marker still lacks."""
        if not (found := self._beginning.search(text, max(len(text) - self._longest, 0))):
            return None
        marker = self._beginnings[found[0]]
        lacking = marker[len(found[0]) :]
        return self._meanings[marker].removesuffix(lacking), lacking


@lru_cache(maxsize=8)
def call_openings(forms: tuple[CallForm, ...], names: tuple[str, ...]) -> tuple[Openings, Openings]:
    """In the answer, and in reasoning. Where a marker may be mere text, it takes a tool's name to open a call."""
    named: dict[str, str] = {}
    marked: dict[str, str] = {}
    for form in forms if names else ():
        opening = form.opening.partition(GAP)[0].strip()
        before, after = (form.envelope.before_name, '"') if form.body is Body.ENVELOPE else ("", "")
        named |= {text: text for name in names if (text := f"{form.opening.lstrip()}{before}{name}{after}") != name}
        for head in (head.marks for head in heads(form) if opening and head.is_marked):
            start, end = max(opening.find(head[0]), 0), len(opening)
            if _CALL_TAG.fullmatch(head[0]):
                end = start + len(head[0])
            elif head[1:] and head[-1] in opening:  # after several marks, the start of the last leaves no doubt
                end = opening.rindex(head[-1]) + 2
            marked[opening[start:end]] = opening[:end]
    return Openings(marked or named, are_markers=bool(marked)), Openings(named)
