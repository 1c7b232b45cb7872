"""The server's speed beside the Python API's, and its behaviour under load.

    python benchmarks/http_load.py MODEL [--only overhead|batching|load]

MODEL must be a trained one: the load test relies on it to continue a pattern. Exits with 1 if that test finds a fault.
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing, contextmanager

import httpx
import psutil

import mlx_run

CLIENTS = 16


@contextmanager
def started_server(model):
    command = [sys.executable, "-m", "mlx_run", "serve", "-m", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            line = process.stdout.readline() or sys.exit("The server did not start.")
            yield line.split()[-1], psutil.Process(process.pid)
        finally:
            process.terminate()


def story(seed, tokens):
    """Sampled, because greedy text repeats itself and drafting would then set the speed."""
    return {"prompt": f"Story {seed}. Once", "max_tokens": tokens, "temperature": 1.0, "seed": seed, "ignore_eos": True}


async def complete(client, body, *, chunks=None):
    """The reply's text, or its first `chunks` chunks, after which the client hangs up."""
    async with client.stream("POST", "/completions", json=body) as response:
        response.raise_for_status()
        if not body["stream"]:
            return json.loads(await response.aread())["choices"][0]["text"]
        texts = []
        async for line in response.aiter_lines():
            if line == "data: [DONE]" or len(texts) == chunks:
                return "".join(texts)
            if line:
                texts.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
    raise EOFError("the stream was cut")


async def http_rate(client, seeds, tokens, *, stream=True):
    common = {"stream": stream, "seed": None}  # on a Mac, seeded replies share no pass
    start = time.perf_counter()
    await asyncio.gather(*(complete(client, {**story(seed, tokens), **common}) for seed in seeds))
    return len(seeds) * tokens / (time.perf_counter() - start)


async def overhead(client, arguments):
    """Whole requests, prefill included, in alternation so that the machine's drift falls on all alike."""
    rates = {"Python API": [], "HTTP, streamed": [], "HTTP, whole": []}
    with closing(mlx_run.load(arguments.model)) as model:
        for seed in range(arguments.rounds + 1):
            start = time.perf_counter()
            model.generate(**story(seed, arguments.tokens))
            rates["Python API"].append(arguments.tokens / (time.perf_counter() - start))
            rates["HTTP, streamed"].append(await http_rate(client, [seed], arguments.tokens))
            rates["HTTP, whole"].append(await http_rate(client, [seed], arguments.tokens, stream=False))
    for name, values in rates.items():
        ratios = [value / base for value, base in zip(values[1:], rates["Python API"][1:], strict=True)]
        print(f"{name:16}{statistics.median(values[1:]):8.1f} tok/s {statistics.median(ratios):6.3f}x")


async def batching(client, arguments):
    await http_rate(client, range(8), 8)
    one, eight = [], []
    for first in range(100, 100 + 9 * arguments.rounds, 9):
        one.append(await http_rate(client, [first], arguments.tokens))
        eight.append(await http_rate(client, range(first + 1, first + 9), arguments.tokens))
    one, eight = statistics.median(one), statistics.median(eight)
    print(f"{'One client':16}{one:8.1f} tok/s\n{'Eight clients':16}{eight:8.1f} tok/s {eight / one:6.3f}x")


async def one_of_many(client, number):
    """Each request repeats a number of its own, so text from another's cache or connection shows."""
    chance = random.Random(number)
    pattern = f" {10_000 + number * 37},"
    body = {"prompt": pattern * 5, "max_tokens": chance.randint(8, 24), "temperature": 0, "repetition_penalty": 1}
    body["stream"] = chance.random() < 0.7
    leaving = chance.choice(["on a timer", "in mid-reply", None, None, None, None])
    try:
        async with asyncio.timeout(chance.uniform(0, 1) if leaving == "on a timer" else None):
            text = await complete(client, body, chunks=chance.randint(0, 2) if leaving == "in mid-reply" else None)
    except TimeoutError:
        return "disconnects"
    except (httpx.HTTPError, EOFError, KeyError) as error:
        print(f"Request {number}: {error!r}", file=sys.stderr)
        return "errors"
    left = leaving == "in mid-reply" and body["stream"]
    if not (pattern * 24).startswith(text) or not (text or left):
        print(f"Request {number}: expected {pattern!r} over and over, got {text!r}", file=sys.stderr)
        return "wrong texts"
    return "disconnects" if left else "complete"


async def load(client, arguments, process):
    outcomes = Counter({"complete": 0, "disconnects": 0, "errors": 0, "wrong texts": 0})
    numbers, memory = iter(range(arguments.requests)), []

    async def keep_asking():
        for number in numbers:
            outcomes.update([await one_of_many(client, number)])
            memory.append(process.memory_info().rss / 1e6)

    await asyncio.gather(*(keep_asking() for _ in range(CLIENTS)))
    size = -(-len(memory) // 5)
    fifths = [statistics.median(memory[start : start + size]) for start in range(0, len(memory), size)]
    print(f"{CLIENTS} clients, {arguments.requests} requests:", ", ".join(f"{n} {k}" for k, n in outcomes.items()))
    print("Server memory by fifth of the run, MB:", ", ".join(f"{megabytes:.0f}" for megabytes in fifths))
    growing = fifths[-1] > 1.03 * fifths[len(fifths) // 2]  # the first half lets the prefix cache fill
    return not (outcomes["errors"] or outcomes["wrong texts"] or growing)


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--only", choices=["overhead", "batching", "load"])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=500)
    arguments = parser.parse_args()
    with started_server(arguments.model) as (url, process):
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            if arguments.only in (None, "overhead"):
                await overhead(client, arguments)
            if arguments.only in (None, "batching"):
                await batching(client, arguments)
            return arguments.only not in (None, "load") or await load(client, arguments, process)


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
