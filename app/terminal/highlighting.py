"""Syntax highlighting, one line at a time."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, is_token_subtype
from pygments.util import ClassNotFound
from rich.style import Style
from rich.syntax import ANSISyntaxTheme
from rich.text import Text

# The terminal's own colours, and only those that can be read on both light and dark backgrounds.
_THEME = ANSISyntaxTheme(
    {
        Comment: Style(dim=True),
        Comment.Preproc: Style(color="magenta"),
        Keyword: Style(color="magenta"),
        Operator.Word: Style(color="magenta"),
        Keyword.Type: Style(color="cyan"),
        Name.Attribute: Style(color="cyan"),
        Name.Builtin: Style(color="cyan"),
        Name.Decorator: Style(color="cyan"),
        Name.Variable: Style(color="cyan"),
        Name.Class: Style(color="bright_blue"),
        Name.Function: Style(color="bright_blue"),
        Name.Tag: Style(color="bright_blue"),
        Number: Style(color="red"),
        String: Style(color="green"),
        Generic.Deleted: Style(color="red"),
        Generic.Inserted: Style(color="green"),
        Generic.Heading: Style(bold=True),
    }
)
_CONTEXT, _CONTEXT_IN_STRING = 300, 3000
"""Characters of earlier lines that are lexed again with each line."""


@lru_cache(maxsize=32)
def _lexer(language: str) -> Lexer:
    try:
        return get_lexer_by_name(language, startinline=True)
    except ClassNotFound:
        return get_lexer_by_name("text")


@dataclass(frozen=True)
class Highlighter:
    """A lexer cannot be resumed, so it starts again from a recent line that lay outside any string or comment."""

    language: str
    context: str = ""

    def highlight(self, line: str) -> tuple[Text, Self]:
        """The line in colour, and the highlighter for the next one."""
        code = f"{self.context}{line}\n"
        start, end = len(self.context), len(code) - 1
        text = Text(line)
        in_string = False
        # Many lexers see a block comment only once it is closed.
        for at, kind, value in _lexer(self.language).get_tokens_unprocessed(code + " */\n"):
            if at + len(value) > start and (style := _THEME.get_style_for_token(kind)):
                text.stylize(style, max(at - start, 0), max(at + len(value) - start, 0))
            if at + len(value) > end:
                in_string = is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)
                break
        keep = len(code) < (_CONTEXT_IN_STRING if in_string else _CONTEXT)
        return text, replace(self, context=code if keep else "")
