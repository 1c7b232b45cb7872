import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.hostile import HOSTILE

from mlx_run.app.server.page import incremental
from mlx_run.app.server.page.incremental import IncrementalMarkdown
from mlx_run.app.server.page.markdown import render

TAGS = {"p", "br", "hr", "a", "em", "strong", "s", "code", "pre", "span", "figure", "figcaption", "blockquote"}
TAGS |= {"ul", "ol", "li", "table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}


class Outline(HTMLParser):
    """Checks every tag, and reduces HTML to what a reader sees: words, each with its elements and item number."""

    def __init__(self, html):
        super().__init__()
        self.words, self._open, self._numbers = [], [], []
        self.feed(html)
        assert not self._open

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in TAGS
        assert attributes.keys() <= {"class", "start", "href", "title", "target", "rel"}
        assert re.match("https?://|mailto:", attributes.get("href", "https://"), re.IGNORECASE)
        if tag in ("ol", "ul"):
            self._numbers.append(int(attributes.get("start", 1)) - 1 if tag == "ol" else None)
        if tag == "li" and self._numbers[-1] is not None:
            self._numbers[-1] += 1
        self._open.append(tag)

    def handle_endtag(self, tag):
        assert self._open.pop() == tag
        if tag in ("ol", "ul"):
            self._numbers.pop()

    def handle_data(self, data):
        self.words += [(word, [tag for tag in self._open if tag != "p"], [*self._numbers]) for word in data.split()]


def streamed(text, size):
    """What the page holds after each piece: HTML, and the plain text after it."""
    markdown, settled, unsettled, plain = IncrementalMarkdown(), "", "", ""
    for start in range(0, len(text), size):
        update = markdown.feed(text[start : start + size])
        if "plain" in update:
            plain += update["plain"]
        else:
            settled, unsettled, plain = settled + update["settled"], update["open"], ""
        yield settled + unsettled, plain


def test_code_is_highlighted_and_keeps_its_text():
    html = render('```python extra\n\nif a < b: print("<i>")\n```')
    assert '<span class="t-k">if</span>' in html
    assert "<figcaption>python</figcaption>" in html
    assert unescape(re.sub("<.*?>", "", html)) == 'python\nif a < b: print("<i>")\n'


@pytest.mark.parametrize("text", ["2*3*4", "x**2 + y**2", "__init__.py", r"\(a\)"])
def test_maths_and_code_keep_their_marks(text):
    assert render(f"{text}\n**bold**") == f"<p>{text}<br />\n<strong>bold</strong></p>\n"


def test_bare_addresses_are_links_and_file_names_are_not():
    html = render("See https://a.invalid/b_c_d, main.py and `http://e.invalid`.")
    assert re.findall('href="(.*?)"', html) == ["https://a.invalid/b_c_d"]


def test_tables_align_by_class():
    assert '<td class="right">2</td>' in render("a|b\n-|-:\n1|2")


def test_an_image_becomes_a_link():
    assert re.fullmatch(
        r'<p><a href="https://a\.invalid/x\.png"[^>]*>cat</a></p>\n', render("![cat](https://a.invalid/x.png)")
    )


@pytest.mark.parametrize(
    "address", ["javascript:alert(1)", "file:///a", "/app/models", "//a.invalid", "data:image/png;,"]
)
def test_other_links_stay_text(address):
    assert render(f"[a]({address})") == f"<p>[a]({address})</p>\n"


def test_every_stage_of_hostile_text_is_safe():
    for html, _ in streamed(HOSTILE, 3):
        Outline(html)
    assert ("<script>window.owned", [], []) in Outline(render(HOSTILE)).words


FRAGMENTS = [
    *HOSTILE.split(),
    "\n",
    "\n\n",
    "\r",
    "\r\n",
    "\0",
    "\u2028",
    " ",
    "    ",
    "\t",
    "- ",
    "1. ",
    "> ",
    "|",
    "~~~",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.sampled_from(FRAGMENTS[-14:]), max_size=40), st.integers(1, 20))
def test_any_text_gives_safe_balanced_html(fragments, size):
    for html, _ in streamed("".join(fragments), size):
        Outline(html)


BLOCKS = [
    "Some **bold** words\nand `code`.",
    "# Title",
    "Underlined\n---",
    "1. one\n1. two\n1. three\n   - inner\n   - more",
    "7. seven\n\n   ```sh\n   ls\n\n   pwd\n   ```\n\n8. eight",
    "- a\n- b\nlazy\n\n* other",
    "```python\ndef f():\n\n    return 1\n```",
    "~~~\n```\n# not a title\n~~~",
    "> quoted\n> - item\n> - item",
    "a | b\n--|--\n1 | 2",
    "***",
]


@settings(max_examples=100)
@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=6), st.integers(1, 30), st.sampled_from(["\n", "\r\n"]))
def test_streaming_ends_as_one_rendering_does(blocks, size, line_end):
    text = "\n\n".join(blocks).replace("\n", line_end)
    *_, (html, plain) = streamed(text, size)
    assert not plain.strip()
    assert Outline(html).words == Outline(render(text)).words


SHAPES = {
    "paragraphs": ("", "Some words of a sentence.\n\n"),
    "one paragraph": ("", "Some words of a sentence. "),
    "code": ("```\n", "total = total + 1\n"),
    "indented code": ("", "    total = total + 1\n\n"),
    "list": ("", "1. an item of the list\n"),
    "nested list": ("- top\n", "  - an item of the list\n"),
    "table": ("a | b\n--|--\n", "left | right\n"),
    "quotation": ("", "> quoted words\n"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_work_is_linear_and_no_word_waits(shape, monkeypatch):
    start, line = SHAPES[shape]
    text = start + line * (6000 // len(line))
    parse, lengths = incremental.parse, []
    monkeypatch.setattr(incremental, "parse", lambda source: lengths.append(len(source)) or parse(source))
    *_, (html, plain) = streamed(text, 8)
    assert sum(lengths) < 20 * len(text)  # Rendering it all each time would be 375 times.
    assert html.count(line.split()[-1]) + plain.count(line.split()[-1]) >= text.count(line) - 1


@pytest.mark.parametrize("shape", SHAPES)
def test_what_follows_a_long_block_is_rendered_at_once(shape):
    start, line = SHAPES[shape]
    *_, (html, plain) = streamed(start + line * 200 + ("```" if shape == "code" else "\n") + "\n**After**", 3)
    assert (html.rpartition("<p>")[2], plain) == ("<strong>After</strong></p>\n", "")
