"""Markdown within one line: emphasis, code spans and links."""

import re
from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.text import Text

from mlx_run.app.cli.console import printable

# HTML is off so that `List<T>` is shown, not swallowed.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").disable("text_join")
_STYLES = {"em": "italic", "strong": "bold", "s": "strike", "a": "underline", "code": "cyan"}
_OPERAND_END = re.compile(r"[A-Za-z0-9)\]]")
_LATEX_ESCAPES = {f"\\{character}" for character in "()[]{},;!\\"}


def styled(source: str) -> Text:
    text = Text()
    _append(text, _PARSER.parseInline(source)[0].children or ())
    return text


def _append(text: Text, tokens: Iterable[Token]) -> None:
    opened: list[tuple[Token, int, bool]] = []
    for token in tokens:
        start = len(text)
        if token.nesting > 0:
            literal = _is_notation(token.markup, text.plain[-1:])
            opened.append((token, start, literal))
            text.append(token.markup * literal)
        elif token.nesting < 0:
            opener, start, literal = opened.pop()
            if literal:
                text.append(token.markup)
            else:
                text.stylize(_STYLES[token.tag], start)
            if opener.tag == "a" and opener.info != "auto":
                _append_address(text, str(opener.attrs["href"]), start)
        elif token.markup in _LATEX_ESCAPES:
            text.append(token.markup)
        elif token.type == "image":
            _append(text, token.children or ())
            _append_address(text, str(token.attrs["src"]), start)
        else:
            # Parsing decodes &#13; and <http://a/%1b>, so even clean source can yield control characters.
            text.append(printable(token.content).replace("\n", " "), _STYLES.get(token.tag))


def _is_notation(mark: str, before: str) -> bool:
    """Standard Markdown would show 2*3*4 as 234, and __init__.py as init.py."""
    return mark == "__" or (mark.startswith("*") and bool(_OPERAND_END.match(before)))


def _append_address(text: Text, address: str, label_start: int) -> None:
    """Links are spelt out: a terminal's hyperlink would let the model hide where it leads."""
    if address != text.plain[label_start:]:
        text.append(f" ({printable(address)})", "dim")
