"""Tokens per second in the chat page beside the Python API, and the cost of rendering a very long reply.

    python benchmarks/page_rate.py MODEL [--only rate|rendering]

Needs the test dependencies and Chromium on the PATH. It uses a temporary store of conversations.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import mlx_run
from mlx_run.app.chat.store import History
from mlx_run.app.server.page.incremental import IncrementalMarkdown

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.browser import PANEL, running_chromium
from support.chats import save

QUESTION = "Explain sorting algorithms, with lists and Python code."
# One promise, because Playwright's own polling would take time from the model.
SECONDS_TO_REPLY = """() => new Promise((resolve) => {
    const [start, stop] = [performance.now(), document.getElementById("stop")];
    new MutationObserver(() => stop.hidden && resolve((performance.now() - start) / 1000))
        .observe(stop, {attributeFilter: ["hidden"]});
    document.querySelector("#afterword button").click();
})"""
SECONDS_TO_LAY_OUT = """async (updates) => {
    const growing = new (await import("/app/static/markdown.js")).GrowingMarkdown();
    document.getElementById("messages").replaceChildren(growing.node);
    const start = performance.now();
    for (const update of updates) {
        growing.apply(update);
        growing.node.offsetHeight;
    }
    return (performance.now() - start) / 1000;
}"""
SHAPES = {
    "Mixed": ("", "## Step\n\nSome **words** here.\n\n1. one\n2. two\n\n```python\nprint(total)\n```\n\n"),
    "One code block": ("```python\n", "total = add(total, 1)  # again\n"),
    "One list": ("", "1. an item with **some** words in it\n"),
    "One paragraph": ("", "A sentence with **some** words in it. "),
}
CHARACTERS_PER_TOKEN = 4
TOKENS_PER_UPDATE = 10


@contextmanager
def opened_page(model):
    command = [sys.executable, "-m", "mlx_run", "serve", "-m", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, running_chromium() as browser:
        try:
            address = next((line.split()[-1] for line in server.stdout if "#secret=" in line), None)
            page = browser.new_page(viewport=PANEL)
            page.goto(address or sys.exit("The server did not start."))
            yield page
        finally:
            server.terminate()


def page_seconds(page, options):
    """From the click to the finished reply on the page. Returns the reply's text too."""
    history = History()
    conversation = save(QUESTION, options=options)
    page.evaluate("(id) => import('/app/static/chat.js').then((chat) => chat.open(id))", conversation.id)
    return page.evaluate(SECONDS_TO_REPLY), history.get(conversation.id).messages[-1].content


def rate(page, arguments):
    """The same replies, prefill included, in alternation so that the machine's drift falls on both alike."""
    pairs = []
    with closing(mlx_run.load(arguments.model)) as model:
        for seed in range(arguments.rounds + 1):
            options = {"max_tokens": arguments.tokens, "ignore_eos": True, "draft": False, "seed": seed}
            start = time.perf_counter()
            reply = model.chat([{"role": "user", "content": QUESTION}], **options)
            api = time.perf_counter() - start
            shown, text = page_seconds(page, options)
            if text != reply.text:
                print(f"Round {seed}: the two replies differ.", file=sys.stderr)
            pairs.append((arguments.tokens / api, arguments.tokens / shown))
    api, shown = map(statistics.median, zip(*pairs[1:], strict=True))
    ratio = statistics.median(shown / api for api, shown in pairs[1:])
    print(f"Python API {api:8.1f} tok/s\nChat page  {shown:8.1f} tok/s {ratio:6.3f}x")


def rendering(page, arguments):
    print(f"{'Reply':16}{'tokens':>8}{'server s':>10}{'page s':>8}")
    step = CHARACTERS_PER_TOKEN * TOKENS_PER_UPDATE
    for name, (opening, repeated) in SHAPES.items():
        for tokens in (2_500, 10_000):
            text = opening + repeated * (tokens * CHARACTERS_PER_TOKEN // len(repeated))
            markdown, start = IncrementalMarkdown(), time.perf_counter()
            updates = [markdown.feed(text[place : place + step]) for place in range(0, len(text), step)]
            seconds = time.perf_counter() - start
            print(f"{name:16}{tokens:8,}{seconds:10.2f}{page.evaluate(SECONDS_TO_LAY_OUT, updates):8.2f}")


def main():
    parts = {"rate": rate, "rendering": rendering}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["MLX_RUN_HOME"] = home
        with opened_page(arguments.model) as page:
            for name in [arguments.only] if arguments.only else parts:
                parts[name](page, arguments)


if __name__ == "__main__":
    main()
