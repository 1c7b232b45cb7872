"""Time the chats on much text: a long conversation beside a short one, many conversations, and long replies.

    python benchmarks/chat_scale.py [long|many|replies]...

`long` needs the test dependencies and Chromium on the PATH. No model runs, and the store is a temporary one.
"""

import io
import itertools
import os
import random
import statistics
import string
import sys
import tempfile
import time
import timeit
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from rich.console import Console

from mlx_run.app.chat import store
from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import ROOT, Conversation, Message
from mlx_run.app.chat.database import transaction
from mlx_run.app.chat.export import as_json
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.terminal.commands import obey
from mlx_run.app.terminal.screen import ReplyView
from mlx_run.app.terminal.session import Session
from mlx_run.app.terminal.transcript import print_messages

sys.path.append(str(Path(__file__).parents[1] / "tests"))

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
# From an action to the frame after the one in which the condition holds.
TIMED = """async () => {
    const [chat, count] = [await import("/app/static/chat.js"), messages.children.length];
    const start = performance.now();
    ACTION;
    do await new Promise(requestAnimationFrame); while (!(CONDITION));
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""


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


def milliseconds(job, repeat=5):
    return statistics.median(timeit.repeat(job, number=1, repeat=repeat)) * 1000


def write(texts, versions=0):
    """One path of questions and replies, with earlier versions spread evenly over its replies."""
    messages, parent = [], ROOT
    doubled = set(range(len(texts) - 1, 0, -len(texts) // versions)) if versions else ()
    for place, text in enumerate(texts):
        for _ in range(1 + (place in doubled)):
            messages.append(Message(("user", "assistant")[place % 2], text, id=-len(messages) - 1, parent=parent))
        parent = messages[-1].id
    return store.History().save(Conversation(), messages, {"tip": parent})[0]


def store_times(conversation):
    history, chat = store.History(), Chat(conversation)
    return {
        "store: open": milliseconds(lambda: history.get(conversation.id)),
        "store: save a growing reply": milliseconds(lambda: chat.put(chat.conversation.messages[-1])),
        "store: export as JSON": milliseconds(lambda: as_json([history.get(conversation.id)]), 1),
    }


def terminal_times(conversation):
    console = Console(file=io.StringIO(), width=100, height=40, force_terminal=True, _environ={})

    def resume():
        session = Session(console, Chat(store.History().get(conversation.id)), None, None)
        session.recap(session.conversation.messages)
        return session

    session = resume()
    return {
        "terminal: resume": milliseconds(resume),
        "terminal: look for news": milliseconds(session.has_news),
        "terminal: list versions": milliseconds(lambda: obey(session, "/version")),
        "terminal: switch version": milliseconds(lambda: obey(session, "/version 2")),
        "terminal: history show": milliseconds(lambda: print_messages(console, conversation, conversation.messages), 1),
    }


def page_times(conversation, page):
    def until(action, condition):
        return page.evaluate(TIMED.replace("ACTION", action).replace("CONDITION", condition))

    def shows(text):
        return f"document.querySelector('.assistant:last-child')?.textContent.includes('{text}')"

    def opening():
        until("chat.newChat()", "true")
        return until(f"chat.open({conversation.id})", shows("/2"))

    def switch(arrow, text):
        return until(f"document.querySelector('.assistant:last-child [title^={arrow}]').click()", shows(text))

    def exchange():
        return until(
            "chat.ask({text: 'More'})", f"messages.children.length > count && {shows('Done')} && send.offsetWidth"
        )

    opened = statistics.median(opening() for _ in range(3))
    switched = statistics.median(switch(*step) for step in [("Previous", "1/2"), ("Next", "2/2")] * 2)
    return {
        "page: open": opened,
        "page: switch version": switched,
        "page: send and get a reply": statistics.median(exchange() for _ in range(3)),
    }


def long():
    from support.browser import PANEL, running_chromium
    from support.puppet import Puppet
    from support.server import running_server
    from support.tiny import write_tiny

    puppet = Puppet()
    opened = puppet.stream_chat
    puppet.stream_chat = lambda *given, **options: (stream := opened(*given, **options)).say("Done").end() or stream
    reply = f"{PROSE * 2}\n\n- {PROSE}\n\n```py\n{CODE}```"
    with (
        patch("mlx_run.app.server.work.pool.load", lambda *_, **__: puppet),
        running_server(write_tiny(Path(os.environ["MLX_RUN_HOME"], "model"))) as server,
        running_chromium() as browser,
    ):
        page = browser.new_page(viewport=PANEL)
        page.goto(server.page_url)
        page.get_by_text("Ask anything").wait_for()
        columns = []
        for count, versions in ((40, 4), (2000, 200)):
            made = write([f"{reply if place % 2 else PROSE}\n\n{place}" for place in range(count)], versions)
            columns.append(store_times(made) | terminal_times(made) | page_times(made, page))
    print(f"{'Milliseconds':30}{'40 messages':>12}{'2,000 with 200 versions':>25}{'ratio':>8}")
    for name, short in columns[0].items():
        print(f"  {name:28}{short:12.1f}{columns[1][name]:25.1f}{columns[1][name] / short:8.1f}")


def many():
    """Three exchanges each, in words of Zipf's distribution, and in one transaction to save 10,000 disk syncs."""
    history, chance = store.History(), random.Random(0)
    words = ["the", *("".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 8))) for _ in range(30_000))]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with (
        transaction(history.path, write=True) as database,
        patch.object(store, "transaction", lambda *_, **__: nullcontext(database)),
    ):
        for _ in range(CONVERSATIONS):
            write([" ".join(chance.choices(words, cum_weights=weights, k=count)) for count in (20, 150) * 3])
    Chat(history.get(1)).rename("A needle")
    print(f"{CONVERSATIONS:,} conversations ({history.path.stat().st_size / 1e6:.0f} MB), median of 5")
    doomed = itertools.count(100)
    jobs = {
        "list the first page": history.listings,
        "list the last page": lambda: history.listings(offset=CONVERSATIONS - 50),
        "list all": lambda: history.listings(limit=None),
        "search, common word": lambda: history.listings("the"),
        "search, oldest only": lambda: history.listings("a needle"),
        "search, no match": lambda: history.listings("unheard-of"),
        "open and add a message": lambda: Chat(history.get(50)).send(str(time.time())).begin(),
        "look for news": history.stamp,
        "delete": lambda: history.delete(next(doomed)),
    }
    for name, job in jobs.items():
        print(f"  {name:24} {milliseconds(job):6.1f} ms")


def replies():
    print(f"Rendering a reply that arrives at {TOKENS_PER_SECOND} tok/s")
    for name, (opening, body) in REPLIES.items():
        _, short, long = (render_seconds(opening, body, tokens) for tokens in (200, 1000, 10_000))
        share = long / (10_000 / TOKENS_PER_SECOND)
        print(f"  {name:16} 1,000 tokens {short:.2f} s   10,000 tokens {long:.2f} s   {share:.1%} of the reply's time")


if __name__ == "__main__":
    parts = {"long": long, "many": many, "replies": replies}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as os.environ["MLX_RUN_HOME"]:
            parts[part]()
