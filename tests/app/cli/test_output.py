import subprocess
import sys
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from mlx_run.app.console.output import printable

REPLY = r"""
from mlx_run.app.console.replies import write_reply
from mlx_run.app.exchange.reply import Piece, Reply
pieces = [Piece(reasoning="hm\x1b[2J"), Piece(text="a\x1b"), Piece(text="]0;title\x07\x9b2J\r\tb")]
write_reply(pieces, Reply(), max_tokens=None, stats=False)
"""
BAR = """
from mlx_run.app.console import output as console
console._BAR_DELAY = console._BAR_INTERVAL = 0
with console.progress_bar("a/b") as progress:
    for done in (0, 1_000_000_000, 2_000_000_000):
        progress("Downloading", done, 2_000_000_000)
    print("done")
"""


@given(st.text(st.characters(max_codepoint=0x100)))
def test_no_control_character_is_printable(text):
    assert {letter for letter in printable(text) if unicodedata.category(letter) == "Cc"} <= {"\n", "\t"}


def test_a_terminal_gets_dim_reasoning_and_no_sequence_from_the_model(on_terminal, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert on_terminal("-c", REPLY) == "\x1b[2mhm␛[2J\x1b[0m\x1b[2m\n\x1b[0ma␛]0;title2J\tb\n"


def test_a_pipe_gets_the_exact_text_and_no_reasoning():
    result = subprocess.run([sys.executable, "-c", REPLY], capture_output=True)
    assert (result.stdout.decode(), result.stderr) == ("a\x1b]0;title\x07\x9b2J\r\tb", b"hm\x1b[2J\n")


def test_a_bar_is_drawn_and_erased_on_a_terminal_only(on_terminal):
    shown = on_terminal("-c", BAR)
    assert "Fetching a/b, 2.0 GB" in shown
    assert "50% of 2.0 GB" in shown
    assert shown.endswith("\r\x1b[Kdone\n")
    assert subprocess.run([sys.executable, "-c", BAR], capture_output=True).stderr == b""
