"""What the engine adds to raw speed, and what it costs in memory: `python benchmarks/engine.py MODEL`.

Second turns, drafts that cannot help, sampling at a large vocabulary, peak memory, and two ranks against one process.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import mlx.core as mx

import mlx_run
from mlx_run.app.engine.sampling import Rows, Sampler, pick
from mlx_run.app.exchange.options import Options
from mlx_run.app.library.summary import summarise
from mlx_run.app.measure import bench
from mlx_run.app.system import memory
from mlx_run.archs.ops.devices import choose_ops

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.ranks import outcome, ranks


def second_turn(model):
    words = random.Random(0).choices(["river", "stone", "light", "green", "north", "paper", "music", "water"], k=1950)
    messages = [{"role": "user", "content": f"Here is a list: {' '.join(words)}. Name one word from it."}]
    messages += [{"role": "assistant", "content": model.chat(messages, max_tokens=16).text}]
    messages += [{"role": "user", "content": "Thanks. Now name another one."}]
    warm = model.chat(messages, max_tokens=1).stats
    model.forget()
    cold = model.chat(messages, max_tokens=1).stats.first_token_seconds
    seconds = warm.first_token_seconds
    print(f"Second turn of {warm.prompt_tokens} tokens: {seconds:.3f} s, cold {cold:.2f} s, {cold / seconds:.0f}x")


def idle_drafts(model):
    messages, rates = [{"role": "user", "content": "Write a story about a lighthouse."}], {True: [], False: []}
    for seed in range(5):
        for draft, seen in rates.items():
            seen.append(model.chat(messages, seed=seed, temperature=1, max_tokens=200, draft=draft).stats.decode_rate)
    print(f"A story with drafts on: {median(on / off for on, off in zip(*rates.values(), strict=True)):.3f}x the rate")


def sampling(size=150_000):
    ops, logits = choose_ops(), mx.random.normal((1, size)) * 3
    cases = {
        "greedy": {"temperature": 0},
        "default": {},
        "top-p only": {"top_k": 0},
        "penalty": {"presence_penalty": 1},
    }
    for name, options in cases.items():
        sampler, times = Sampler(Options().merged(**options), [0], size), []
        for _ in range(30):
            started = time.perf_counter()
            mx.eval(pick(ops, logits, [Rows(sampler, [None])]).arrays)
            times.append(time.perf_counter() - started)
        print(f"Sampling from {size:,}, {name}: {median(times) * 1e3:.2f} ms")


def child(path, length):
    """Prints the decoding rate after a prompt, and on every rank the peak memory."""
    try:
        prompt = random.Random(0).choices(range(100, 30000), k=int(length))
        print(mlx_run.load(path).generate(prompt, max_tokens=129, **bench.PLAIN).stats.decode_rate)
    finally:
        print(memory.peak_memory())


def processes(path):
    summary = summarise(Path(path))

    def command(length):
        return [sys.executable, __file__, path, str(length)]

    def alone(length):
        return list(map(json.loads, subprocess.check_output(command(length)).split()))

    for length in (16, 400, 4000):
        peak, cache = alone(length)[1], summary.cache_bytes(length + 129)
        sizes = (
            memory.format_bytes(size) for size in (summary.weight_bytes, cache, peak - summary.weight_bytes - cache)
        )
        print("Peak memory after {} tokens: weights {} + cache {} + {}".format(length, *sizes))
    runs = []
    for _ in range(9):
        rate, peak = alone(16)
        with tempfile.TemporaryDirectory() as folder, ranks(Path(folder), [command(16)] * 2) as both:
            shared_rate, *peaks = (json.loads(line) for process in both for line in outcome(process)[1].split())
        runs.append((shared_rate / rate, max(peaks) / peak))
    print(
        "Two ranks: {:.0%} of the decoding rate, each at most {:.0%} of the memory".format(
            *map(median, zip(*runs, strict=True))
        )
    )


if __name__ == "__main__":
    if sys.argv[2:]:
        child(*sys.argv[1:])
    else:
        processes(sys.argv[1])  # first: on Linux, a child inherits its parent's peak
        loaded = mlx_run.load(sys.argv[1])
        second_turn(loaded)
        idle_drafts(loaded)
        sampling()
