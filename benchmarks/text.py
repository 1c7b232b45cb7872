"""Times tokenizers, chat encoding, reply parsing and JSON constraints.

usage: python benchmarks/text.py [MODEL_PATH ...]
A made-up vocabulary of 150,000 tokens is always timed too.
"""

import json
import random
import string
import sys
import time
from functools import partial
from pathlib import Path

from mlx_run.app.text.constraint import Constraint
from mlx_run.app.text.fitting import fit_chat
from mlx_run.app.text.from_gguf import tokenizer_from_gguf
from mlx_run.app.text.loading import tokenizer_for
from mlx_run.app.text.parsing import ReplyParser
from mlx_run.app.text.vocabulary import to_alphabet
from mlx_run.quant.files.checkpoint import open_checkpoint

MEGABYTE = (Path(json.__file__).read_text("utf-8") * 100)[:1_000_000]
TOOLS = [{"type": "function", "function": {"name": "now"}}]


def large_vocabulary(size=150_000):
    chooser, merges = random.Random(0), {}
    stems = [to_alphabet(b" "), *string.ascii_lowercase]
    while len(merges) < size - 257:
        stem, letter = chooser.choice(stems), chooser.choice(string.ascii_lowercase)
        if stem + letter not in merges:
            merges[stem + letter] = f"{stem} {letter}"
            stems.append(stem + letter)
    tokens = [*(to_alphabet(bytes([byte])) for byte in range(256)), *merges, "<|im_end|>"]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": list(merges.values())}
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": template}


def timed(label, work, count=1):
    start = time.perf_counter()
    result = work()
    print(f"  {label:<44}{(time.perf_counter() - start) / count * 1000:10.3f} ms")
    return result


def follow(constraint, ids):
    for token in ids:
        constraint.allowed()
        constraint.advance(token)


def report(name, load):
    print(name)
    tokenizer = timed("load", load)
    ids = timed("encode 1 MB", lambda: tokenizer.encode(MEGABYTE))
    parser = ReplyParser(tokenizer, [], stop=["never said"], chat=True, tools=TOOLS)
    timed("parse a reply of 10,000 tokens", lambda: list(map(parser.feed, ids[:10_000])))
    if tokenizer.has_template:
        question = {"role": "user", "content": MEGABYTE[:200]}
        history = [question, {"role": "assistant", "content": MEGABYTE[200:600]}] * 5_000 + [question]
        timed("first chat prompt", lambda: tokenizer.encode_chat([question]))
        timed("next chat prompt", lambda: tokenizer.encode_chat([question]))
        timed("fit 10,000 messages into 8,192 tokens", lambda: fit_chat(tokenizer.encode_chat, history, 8192))
    constrain = partial(Constraint, tokenizer, {"type": "object"}, logit_count=tokenizer.size)
    timed("first constraint", constrain)
    constraint = timed("next constraint", constrain)
    reply = tokenizer.encode_continuation(json.dumps({"lines": MEGABYTE[:4000].splitlines()}))
    timed("constrain, per token", lambda: follow(constraint, reply), len(reply))


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        report(path.name, partial(tokenizer_for, open_checkpoint(path)))
    report("150,000 made-up tokens", partial(tokenizer_from_gguf, large_vocabulary()))
