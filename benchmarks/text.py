"""Times the text layer on the host, as a Mac runs it too: prompts, reading replies, and constraints.

usage: python benchmarks/text.py [MODEL_PATH ...]
Without a model it uses a made-up vocabulary of 260,000 tokens. Work that must stay linear is also timed at a tenth of
its size: a ratio near 10 is linear.
"""

import json
import random
import string
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.options import Options
from mlx_run.app.text.alphabet import to_alphabet
from mlx_run.app.text.files.from_gguf import tokenizer_from_gguf
from mlx_run.app.text.files.loading import tokenizer_for
from mlx_run.app.text.prompts.fitting import fit_chat
from mlx_run.app.text.replies.reading import reply_reader
from mlx_run.errors import ContextOverflowError
from mlx_run.quant.files.checkpoint import open_checkpoint

CODE = (Path(json.__file__).read_text("utf-8") * 100)[:1_000_000]
QUESTION = {"role": "user", "content": "Go on."}
TEMPLATE = """{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>
<function={{ c.function.name }}>
{% for key, value in c.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def large_vocabulary(size=260_000):
    chooser, merges = random.Random(0), {}
    stems = [to_alphabet(b" "), *string.ascii_lowercase]
    while len(merges) < size - 258:
        stem, letter = chooser.choice(stems), chooser.choice(string.ascii_lowercase)
        if stem + letter not in merges:
            merges[stem + letter] = f"{stem} {letter}"
            stems.append(stem + letter)
    tokens = [*(to_alphabet(bytes([byte])) for byte in range(256)), *merges, "<|im_start|>", "<|im_end|>"]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": list(merges.values())}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


def tools(count, strict=False):
    def parameters(number):
        properties = {"text": {"type": "string"}, f"count_{number}": {"type": "integer", "minimum": 0}}
        properties |= {"mode": {"enum": ["read", "write"]}, "paths": {"type": "array", "items": {"type": "string"}}}
        return {"type": "object", "properties": properties, "required": ["text"], "additionalProperties": False}

    described = ({"name": f"tool_{n}", "description": CODE[n : n + 300], "strict": strict} for n in range(count))
    return [{"type": "function", "function": f | {"parameters": parameters(n)}} for n, f in enumerate(described)]


def calling(text):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "tool_0", "arguments": {"text": text}}}]}


def timed(label, work, count=1, tenth=None):
    def seconds(function):
        start = time.perf_counter()
        return function(), time.perf_counter() - start

    small = tenth and seconds(tenth)[1]
    result, whole = seconds(work)
    print(f"  {label:<56}{whole / count * 1000:10.3f} ms" + (f"{whole / small:7.1f} x a tenth" if small else ""))
    return result


def reader(tokenizer, schema=None, **chat):
    return reply_reader(tokenizer, [], Options(schema=schema), tokenizer.size, ChatOptions(**chat), [QUESTION])


def follow(parser, constraint, ids):
    for token in ids:
        if constraint:
            constraint.allowed()
            constraint.advance(token)
        parser.feed(token)


def written_call(tokenizer, text):
    """The tokens of a call, as the template writes it."""
    asked = len(tokenizer.encode_chat([QUESTION], tools=tools(1)))
    ids = tokenizer.encode_chat([QUESTION, calling(text)], tools=tools(1))[asked:]
    return ids[: next(place for place, token in enumerate(ids) if token in tokenizer.stop_ids)]


def agent(tokenizer, turns):
    messages, offered = [QUESTION], tools(20)
    for turn in range(turns):
        messages += [calling(f"{turns} {turn}"), {"role": "tool", "content": f"{turns} {turn} {CODE[:3000]}"}]
        tokenizer.encode_chat(messages, tools=offered)
    return messages, offered


def refuse(tokenizer):
    with suppress(ContextOverflowError):
        tokenizer.encode_chat([{"role": "user", "content": "1234567\n" * 900_000}], limit=131_072)


def report(name, load):
    print(name)
    tokenizer = timed("load", load)
    ids = timed("encode 1 MB", lambda: tokenizer.encode(CODE))
    timed("first chat prompt", lambda: tokenizer.encode_chat([QUESTION]))
    timed("derive the dialect", lambda: tokenizer.dialect)
    timed("next chat prompt", lambda: tokenizer.encode_chat([QUESTION]))
    history = [{"role": "user", "content": CODE[:200]}, {"role": "assistant", "content": CODE[200:600]}] * 5_000
    timed("fit 10,000 messages into 8,192 tokens", lambda: fit_chat(tokenizer.encode_chat, history[:-1], 8192))
    timed("refuse 7 MB of digits, context 131,072", partial(refuse, tokenizer))

    prompt = partial(tokenizer.encode_chat, [QUESTION])
    timed("prompt with 100 tools", lambda: prompt(tools=tools(100)), tenth=lambda: prompt(tools=tools(10)))
    messages, offered = timed("an agent's 100 turns, a prompt each", partial(agent, tokenizer, 100), 100)
    text = tokenizer.decode(timed("  its last prompt", lambda: tokenizer.encode_chat(messages, tools=offered)))
    timed("  tokenizing that prompt afresh", lambda: tokenizer.encode_marker(text))

    parser, _ = reader(tokenizer, tools=tools(100))
    timed("read text beside 100 tools, per token", lambda: follow(parser, None, ids[:20_000]), 20_000)
    timed("first constraint", lambda: reader(tokenizer, {"type": "object"}))
    reply = tokenizer.encode_continuation(json.dumps({"lines": CODE[:4000].splitlines()}))
    following = partial(follow, *reader(tokenizer, {"type": "object"}), reply)
    timed("constrain to JSON and read, per token", following, len(reply))
    for label in ("set up 100 strict tools", "  again"):
        timed(label, lambda: reader(tokenizer, tools=tools(100, strict=True)))
    short, long = (written_call(tokenizer, CODE[:size]) for size in (10_000, 100_000))
    for label, strict in (("read", False), ("constrain and read", True)):
        runs = [partial(follow, *reader(tokenizer, tools=tools(100, strict)), ids) for ids in (long, short)]
        timed(f"{label} a 100 KB argument, per token", runs[0], len(long), runs[1])


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        report(path.name, partial(tokenizer_for, open_checkpoint(path)))
    if not sys.argv[1:]:
        report("260,000 made-up tokens", partial(tokenizer_from_gguf, large_vocabulary()))
