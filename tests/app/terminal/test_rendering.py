"""What a terminal emulator shows once it has been sent a streamed reply."""

import io
import itertools
import re

import pyte
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.terminal import highlighting, inline
from mlx_run.app.terminal.screen import ReplyView

OWN_SEQUENCES = re.compile(r"\x1b\[[\d;]*m|\x1b\[1A\r\x1b\[2K")


def new_view(width=40, height=8):
    """Each piece gets a frame: the clock runs a second a call."""
    console = Console(
        file=io.StringIO(), width=width, height=height, force_terminal=True, color_system="standard", _environ={}
    )
    return ReplyView(console, itertools.count().__next__), console.file


def sent(text, step=3, **size):
    view, file = new_view(**size)
    for at in range(0, len(text), step):
        view.show(Piece(text[at : at + step]))
    view.close()
    return file.getvalue()


def cells(output, width=40, height=8):
    screen = pyte.HistoryScreen(width, height, history=100_000)
    pyte.Stream(screen).feed(output.replace("\n", "\r\n"))
    lines = [*screen.history.top, *(screen.buffer[y] for y in range(height))]
    return [[line[x] for x in range(width)] for line in lines]


def shown(output, **size):
    return "\n".join("".join(cell.data for cell in row).rstrip() for row in cells(output, **size)).rstrip()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "\n\n# Title\n\n\n\nSome **bold**, `a*b*c`\nand List<T></kbd>",
            "Title\n\nSome bold, a*b*c\nand List<T></kbd>",
        ),
        ("- " + "word " * 9 + "\n    - in\n7. seven", "• " + "word " * 6 + "word\n  word word\n    • in\n7. seven"),
        ("2*3*4, x**2 + y**2, __init__.py", "2*3*4, x**2 + y**2, __init__.py"),
        (r"\(a\) \*b\* &lt; ***c*** 是**d**", r"\(a\) *b* < c 是d"),
        ("> quoted\n> - item", "│ quoted\n│ • item"),
        ("[text](http://a.b) <http://c.d> ![cat](c.png)", "text (http://a.b) http://c.d cat (c.png)"),
        ("Code:\n\n    a = __b__", "Code:\n\n    a = __b__"),
        ("a | b\nplain", "a | b\nplain"),
        ("|a|n|\n|-|-:|\n|x|10|\n|y|1|2|\nend", "a     n\n───────\nx    10\ny   1|2\nend"),
        ("1. Run\n   ````sh\n   # *a*\n\n   ```\n   ````\n2. *b*", "1. Run\n── sh ~\n# *a*\n\n```\n~\n2. b"),
        ("> ```\n> > x\n> ```\n*b*", "~\n> x\n~\nb"),
        ("```py\nunclosed | a", "── py ~\nunclosed | a"),
    ],
)
def test_markdown(source, expected):
    assert re.sub("─{20,}", "~", shown(sent(source))) == expected


def test_text_shows_before_its_line_ends():
    view, file = new_view()
    view.show(Piece("Hello **wor"))
    assert shown(file.getvalue()) == "Hello **wor"
    view.show(Piece("ld**"))
    assert shown(file.getvalue()) == "Hello world"
    assert [cell.bold for cell in cells(file.getvalue())[0][4:8]] == [False, False, True, True]


def test_code_is_highlighted_across_lines():
    python = cells(sent('```python\ndef f():\n    x = """\nif\n"""\nif\n```'))
    assert [python[row][0].fg for row in (1, 3, 5)] == ["magenta", "green", "magenta"]
    assert cells(sent("```js\n/*\nif\n*/\nif\n```"))[2][0].fg == "default"


def test_long_code_lines_are_left_whole_for_copying():
    line = "\tcurl " + "--flag " * 500 + "end"
    output = sent(f"```\n{line}\n```", step=37)
    assert f"{line}\n" in output
    assert shown(output).replace("\n", "").count("--flag") == 500


def test_only_reasoning_is_dimmed():
    view, file = new_view()
    view.show(Piece(reasoning="Thinking"))
    view.show(Piece("Answer", " hard"))
    view.close()
    assert shown(file.getvalue()) == "Thinking hard\n\nAnswer"
    assert re.findall(r"\x1b\[2m(.*?)\x1b\[0m", file.getvalue())[-1] == "Thinking hard"


WORDS = [f"w{n}" for n in range(500)]
TALL = {
    "paragraph": " ".join(WORDS),
    "item": "- " + " ".join(WORDS),
    "list": "\n".join(f"- **{word}**" for word in WORDS),
    "code": "```python\n" + "\n".join(WORDS),
    "table": "|a|\n|-|\n" + "\n".join(f"|{word}|" for word in WORDS),
}


@pytest.mark.parametrize("kind", TALL)
def test_a_reply_taller_than_the_terminal_appears_once_and_in_order(kind):
    assert re.findall(r"w\d+", shown(sent(TALL[kind], step=37))) == WORDS


def test_a_long_paragraph_has_no_short_rows():
    assert min(map(len, shown(sent(TALL["paragraph"], step=37)).splitlines()[:-1])) > 34


@pytest.mark.parametrize("kind", TALL)
def test_work_grows_in_step_with_the_reply(kind, monkeypatch):
    read = []
    parse, highlight = inline._PARSER.parseInline, highlighting.Highlighter.highlight
    monkeypatch.setattr(inline._PARSER, "parseInline", lambda text: read.append(len(text)) or parse(text))
    monkeypatch.setattr(
        highlighting.Highlighter,
        "highlight",
        lambda self, line: read.append(len(self.context + line)) or highlight(self, line),
    )

    def work(text):
        read.clear()
        sent(text, step=101)
        return sum(read)

    assert work(TALL[kind] + TALL[kind][10:] * 3) < 6 * work(TALL[kind])


FRAGMENTS = [
    *("\n", "\n", "\n\n", " ", "    ", "\t", "word ", "世界", "x" * 45, "long " * 170),
    *("```", "```py\n", "~~~", "`", "**", "_", "# ", "> ", "- ", "1. ", "|", "|-|-|\n", "|a|b|\n", "---", "[a](", ")"),
    *("\x1b[2J", "\x9b", "\r", "\x07", "\x08", "&#27;", "&#13;", "&#x9b;", "&NewLine;", "[red]", "[/]"),
    *(
        "<http://a/%1b[2J%07>",
        "[a](http://b/\x1b\\)",
        "![&#13;](&#13;)",
        "\x1b]8;;http://a\x1b\\",
        "\x1b]52;c;YQ==\x07",
    ),
]
replies = st.lists(st.sampled_from(FRAGMENTS), min_size=5, max_size=25).map("".join)


@given(replies, st.integers(2, 40))
def test_streaming_leaves_what_one_piece_would(text, step):
    assert shown(sent(text, step)) == shown(sent(text, len(text)))


@given(replies, st.integers(1, 60))
def test_only_our_own_sequences_reach_the_terminal(text, width):
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", OWN_SEQUENCES.sub("", sent(text, 23, width=width)))


@pytest.mark.parametrize("form", ["{}", "`{}`", "```{}\n", "```\n{}", "|{}|\n|-|\n|{}|", "[{}]({})", "# {}"])
def test_no_construct_carries_an_escape(form):
    text = form.replace("{}", "\x1b[2J&#13;&#27;<http://a/%1b[2J%07%0d%c2%9b>")
    assert not set(OWN_SEQUENCES.sub("", sent(text))) & set("\x1b\r\x07\x9b")
