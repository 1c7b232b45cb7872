"""Markdown to HTML that is safe to insert: no raw HTML, no images, and links only to the web and to mail."""

import re
from collections.abc import Sequence
from functools import lru_cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from mlx_run.app.markdown.literal_marks import keep_notation

MAX_HIGHLIGHTED_CHARACTERS = 100_000
_OUTSIDE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_FORMATTER = HtmlFormatter(nowrap=True, classprefix="t-")


@lru_cache(maxsize=64)  # A miss searches every installed package for plug-ins.
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


def _link_start(token: Token, attribute: str) -> str:
    address = escape(str(token.attrs[attribute]))
    return f'<a href="{address}" title="{address}" target="_blank" rel="noopener noreferrer">'


class _Renderer(RendererHTML):
    def fence(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        code = tokens[idx].content
        language = (tokens[idx].info.split() or [""])[0][:30]
        lexer = _lexer(language) if language and len(code) <= MAX_HIGHLIGHTED_CHARACTERS else None
        body = highlight(code, lexer, _FORMATTER) if lexer else escape(code)
        if not code.endswith("\n"):  # The line is still being written, and Pygments has ended it.
            body = body.removesuffix("\n")
        return f"<figure><figcaption>{escape(language)}</figcaption><pre><code>{body}</code></pre></figure>"

    code_block = fence

    def link_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        return _link_start(tokens[idx], "href")

    def image(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """A link, because loading an image would tell its host what the model wrote in the address."""
        return f"{_link_start(tokens[idx], 'src')}{escape(tokens[idx].content or 'image')}</a>"

    def td_open(self, tokens: Sequence[Token], idx: int, options: OptionsDict, env: EnvType) -> str:
        """Alignment as a class, because the page's security policy forbids inline styles."""
        alignment = str(tokens[idx].attrs.get("style", "left")).removeprefix("text-align:")
        return f'<{tokens[idx].tag} class="{alignment}">'

    th_open = td_open


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_OUTSIDE_LINK.match(url))


_OPTIONS = {"html": False, "breaks": True, "linkify": True, "maxNesting": 100}
_PARSER = _Parser("commonmark", _OPTIONS, renderer_cls=_Renderer)
_PARSER.enable(["table", "strikethrough", "linkify"]).use(keep_notation)
# Only addresses with a scheme: main.py and README.md would pass for domains.
assert _PARSER.linkify
_PARSER.linkify.set({"fuzzy_link": False, "fuzzy_email": False, "fuzzy_ip": False})


def parse(text: str) -> list[Token]:
    return _PARSER.parse(text)


def to_html(tokens: Sequence[Token]) -> str:
    html: str = _PARSER.renderer.render(tokens, _PARSER.options, {})
    return html


def render(text: str) -> str:
    return to_html(parse(text))
