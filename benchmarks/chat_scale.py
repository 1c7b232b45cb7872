"""Time the terminal chat's renderer on long replies, and the history on many conversations."""

import io
import itertools
import random
import statistics
import string
import tempfile
import time
import timeit
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from rich.console import Console

from mlx_run.app.chat import store
from mlx_run.app.chat.conversation import Conversation, Message
from mlx_run.app.chat.database import transaction
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.terminal.screen import ReplyView

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_SECOND = 100
CONVERSATIONS = 10_000

PROSE = "The **cache** keeps each layer's keys, so `decode` reads only the new token, and _nothing_ else. "
CODE = 'def area(radius: float) -> float:\n    """Of a circle."""\n    return math.pi * radius**2  # exact\n\n'
ROW = "| Q4_K | 4.5 bits | the same codes, in groups of 32 |\n"
TABLE = "| Type | Size | Form |\n|---|--:|---|\n"
REPLIES = {
    "mixed Markdown": (
        "",
        f"## Part\n\n{PROSE * 4}\n\n- {PROSE}\n- {PROSE}\n\n```py\n{CODE * 3}```\n\n{TABLE}{ROW * 3}\n",
    ),
    "one paragraph": ("", PROSE),
    "one code block": ("```python\n", CODE),
    "one table": (TABLE, ROW),
}


def render_seconds(opening: str, body: str, tokens: int) -> float:
    """The view's clock advances as if a model were producing the tokens, so it draws the frames that it would."""
    length = tokens * CHARACTERS_PER_TOKEN
    text = opening + body * (length // len(body) + 1)
    now = 0.0
    console = Console(file=io.StringIO(), width=100, height=40, force_terminal=True, _environ={})
    view = ReplyView(console, lambda: now)
    started = time.perf_counter()
    for at in range(0, length, CHARACTERS_PER_TOKEN):
        now += 1 / TOKENS_PER_SECOND
        view.show(Piece(text[at : at + CHARACTERS_PER_TOKEN]))
    view.close()
    return time.perf_counter() - started


def fill(history: store.History) -> None:
    """Three exchanges each, in words of Zipf's distribution, and in one transaction to save 10,000 disk syncs."""
    chance = random.Random(0)
    words = ["the", *("".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 8))) for _ in range(30_000))]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def text(count: int) -> str:
        return " ".join(chance.choices(words, cum_weights=weights, k=count))

    with (
        transaction(history.path, write=True) as database,
        patch.object(store, "transaction", lambda *_, **__: nullcontext(database)),
    ):
        for number in range(CONVERSATIONS):
            exchanges = [(Message("user", text(20)), Message("assistant", text(150))) for _ in range(3)]
            title = "" if number else "A needle"
            history.append(Conversation("model", title=title), *itertools.chain(*exchanges))


def main() -> None:
    print(f"Rendering a reply that arrives at {TOKENS_PER_SECOND} tok/s")
    for name, (opening, body) in REPLIES.items():
        _, short, long = (render_seconds(opening, body, tokens) for tokens in (200, 1000, 10_000))
        share = long / (10_000 / TOKENS_PER_SECOND)
        print(f"  {name:16} 1,000 tokens {short:.2f} s   10,000 tokens {long:.2f} s   {share:.1%} of the reply's time")

    with tempfile.TemporaryDirectory() as folder:
        history = store.History(Path(folder) / "history" / "conversations.db")
        fill(history)
        print(f"{CONVERSATIONS:,} conversations ({history.path.stat().st_size / 1e6:.0f} MB), median of 5")
        doomed = itertools.count(100)
        jobs = {
            "list the first page": history.listings,
            "list the last page": lambda: history.listings(offset=CONVERSATIONS - 50),
            "list all": lambda: history.listings(limit=None),
            "search, common word": lambda: history.listings("the"),
            "search, oldest only": lambda: history.listings("a needle"),
            "search, no match": lambda: history.listings("unheard-of"),
            "open and add a message": lambda: history.append(history.get(50), Message("user", PROSE)),
            "delete": lambda: history.delete(next(doomed)),
        }
        for name, job in jobs.items():
            print(f"  {name:24} {statistics.median(timeit.repeat(job, number=1, repeat=5)) * 1000:6.1f} ms")


if __name__ == "__main__":
    main()
