"""A markdown-it plug-in that keeps the marks of maths and code which models write outside backticks.

Standard Markdown would show 2*3*4 as 234, __init__.py as init.py, and LaTeX's \\(x\\) as (x).
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token

_OPERAND_END = re.compile(r"[A-Za-z0-9)\]]")
_LATEX_ESCAPES = {f"\\{character}" for character in "()[]{},;!\\"}


def keep_notation(parser: MarkdownIt) -> None:
    parser.core.ruler.before("text_join", "notation", _restore_marks)


def _restore_marks(state: StateCore) -> None:
    for block in state.tokens:
        tokens, before = block.children or [], ""
        kept: list[bool] = []
        for index, token in enumerate(tokens):
            if token.nesting > 0:
                kept.append(token.markup == "__" or (token.markup[:1] == "*" and bool(_OPERAND_END.match(before))))
            literal = kept[-1] if token.nesting > 0 else kept.pop() if token.nesting else token.markup in _LATEX_ESCAPES
            if literal:
                tokens[index] = Token("text", "", 0, content=token.markup)
            before = "\n" if token.tag == "br" else token.content[-1:] or before
