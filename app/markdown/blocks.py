"""Splits Markdown into blocks as it arrives, a line at a time.

A parser of whole documents would read the reply again for every token, and could change its mind about what has
already been drawn.
"""

import re
from dataclasses import dataclass, replace
from typing import Literal

_MARKS = re.compile(r"((?: *> ?)*)( *)(?:([-*+]|\d{1,9}[.)]) +)?")
_FENCE = re.compile(r"(`{3,}(?!.*`)|~{3,}) *(.*)")
_RULE = re.compile(r" *([-*_=])(?: *\1){2,} *")


@dataclass(frozen=True)
class Line:
    """A line, and all that the next one's meaning depends on. `Line()` is the start of the text."""

    kind: Literal["blank", "prose", "rule", "indented", "opening", "code", "closing"] = "blank"
    text: str = ""
    """Without the marks before it. For the opening of a fence, what follows the fence."""
    quote_depth: int = 0
    indent: str = ""
    marker: str = ""
    starts_block: bool = False
    """Of the top level, or an item of a list there. All that came before is finished."""
    in_list: bool = False
    fence: str = ""
    code_margin: str = ""
    """Matches the quote marks and indent of the fence's opening, which are no part of the code."""

    def next(self, source: str) -> "Line":
        if self.fence:
            code = re.sub(self.code_margin, "", source, count=1)
            if re.fullmatch(f" {{0,3}}{self.fence}+ *", code):
                return Line("closing", in_list=self.in_list)
            return replace(self, kind="code", text=code, starts_block=False)
        if not source.strip():
            return Line(in_list=self.in_list)
        source = source.expandtabs(4)
        marks = _MARKS.match(source)
        assert marks, "the pattern also matches nothing"
        quote, indent, marker = marks.groups("")
        is_later_item = bool(marker and self.in_list and not quote)
        starts = not source[0].isspace() and (self.kind in ("blank", "closing") or is_later_item)
        if _RULE.fullmatch(source, len(quote)):
            return Line("rule", starts_block=starts, in_list=self.in_list)
        in_list = bool(marker or (self.in_list and indent))
        line = Line("prose", source[marks.end() :], quote.count(">"), indent, marker, starts, in_list)
        if opening := _FENCE.fullmatch(line.text):
            margin = f"^(?: *> ?){{0,{line.quote_depth}}} {{0,{marks.end() - len(quote)}}}"
            return replace(line, kind="opening", text=opening[2], fence=opening[1], code_margin=margin)
        return replace(line, kind="indented", text=source[len(quote) :]) if len(indent) >= 4 and not in_list else line
