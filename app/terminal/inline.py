"""Markdown within one line: emphasis, code spans and links."""

from collections.abc import Iterable

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.text import Text

from mlx_run.app.console.output import printable
from mlx_run.app.markdown.literal_marks import keep_notation

# HTML is off so that `List<T>` is shown, not swallowed.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("strikethrough").use(keep_notation)
_STYLES = {"em": "italic", "strong": "bold", "s": "strike", "a": "underline", "code": "cyan"}


def styled(source: str) -> Text:
    text = Text()
    _append(text, _PARSER.parseInline(source)[0].children or ())
    return text


def _append(text: Text, tokens: Iterable[Token]) -> None:
    opened: list[tuple[Token, int]] = []
    for token in tokens:
        start = len(text)
        if token.nesting > 0:
            opened.append((token, start))
        elif token.nesting < 0:
            opener, start = opened.pop()
            text.stylize(_STYLES[token.tag], start)
            if opener.tag == "a" and opener.info != "auto":
                _append_address(text, str(opener.attrs["href"]), start)
        elif token.type == "image":
            _append(text, token.children or ())
            _append_address(text, str(token.attrs["src"]), start)
        else:
            # Parsing decodes &#13; and <http://a/%1b>, so even clean source can yield control characters.
            text.append(printable(token.content).replace("\n", " "), _STYLES.get(token.tag))


def _append_address(text: Text, address: str, label_start: int) -> None:
    """Links are spelt out: a terminal's hyperlink would let the model hide where it leads."""
    if address != text.plain[label_start:]:
        text.append(f" ({printable(address)})", "dim")
