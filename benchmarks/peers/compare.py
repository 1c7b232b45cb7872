"""mlx-run and its peers in turn, on the same files and cores; writes the table and chart of docs/speed.md.

`--peer-python` is an interpreter that has llama-cpp-python, built for this machine. llama.cpp runs both with and
without flash attention, and the better figure counts.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from operator import truediv
from pathlib import Path
from statistics import median

from report import Row, write_docs

import mlx_run

HERE = Path(__file__).parent
THREADS = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
QUESTION = "What is the capital of France?"
FIRST_TOKEN = f"""
import sys, llama_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, n_threads={THREADS}, n_threads_batch={THREADS}, verbose=False)
for piece in model.create_chat_completion([dict(role="user", content=sys.argv[2])], max_tokens=1, stream=True):
    print(piece["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""


def start(stack, python, name, model):
    command = [python, HERE / "runner.py", name, model, str(THREADS)]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def ask(*request):
        print(json.dumps(request), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    ask("timed", [], list(range(100, 164)), 4)
    return ask


def in_turn(measures, repetitions):
    """The median of each function, with their runs interleaved so that the machine's drift hits all alike."""
    runs = [[measure() for measure in measures] for _ in range(repetitions)]
    return [median(column) for column in zip(*runs, strict=True)]


def throughput_rows(model, arguments):
    generator = random.Random(0)

    def tokens(count):
        return generator.choices(range(100, 30000), k=count)

    with ExitStack() as stack:
        runners = [start(stack, sys.executable, "mlx-run", model)]
        runners += [start(stack, arguments.peer_python, name, model) for name in ("llama.cpp", "llama.cpp-flash")]

        def row(work, rate):
            ours, *peers = in_turn([lambda ask=ask: rate(ask) for ask in runners], arguments.repetitions)
            return Row(model.stem, work, ours, max(peers), "tokens/s")

        for depth in (0, 4096) if model in arguments.models else (0,):
            context, suffix = tokens(depth), f" at depth {depth:,}" if depth else ""
            yield row(f"Prefill{suffix}", lambda ask, held=context: 512 / ask("timed", held, tokens(512), 0)[0])
            yield row(f"Decode{suffix}", lambda ask, held=context: 128 / ask("timed", held, tokens(1), 128)[1])
        if model in arguments.models:
            source = (HERE / "rewrite.txt").read_text()
            task = f"```python\n{source}```\nRewrite this whole file with the method `total` renamed to `value`."
            prompt = mlx_run.load_tokenizer(model).encode_chat([{"role": "user", "content": task}])
            yield row("Rewrite a file", lambda ask: truediv(*reversed(ask("reply", prompt, 520))))


def first_output(command, after=b""):
    """Seconds from starting a command to the first byte that it prints after `after`."""
    started, environment = time.perf_counter(), os.environ | {"PYTHONUNBUFFERED": "1"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        printed = process.stdout.read(len(after) + 1)
        seconds = time.perf_counter() - started
        process.kill()
    if not printed.removeprefix(after):
        raise SystemExit(f"{command[:3]} printed nothing")
    return seconds


def start_row(model, name, peer, command, after=b""):
    ours = [Path(sys.executable).with_name("mlx-run"), "-m", model, QUESTION]
    measures = [lambda: first_output(ours), lambda: first_output(command, after)]
    in_turn(measures, 1)  # warms the disk cache
    return Row(name, "Command to first token", *in_turn(measures, 5), "s", peer)


def rows(arguments):
    for model in arguments.models + arguments.also:
        yield from throughput_rows(model, arguments)
        if model in arguments.models:
            yield start_row(model, model.stem, "llama.cpp", [arguments.peer_python, "-c", FIRST_TOKEN, model, QUESTION])
    if repository := arguments.mlx_lm:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
        command = [sys.executable, "-m", "mlx_lm", "generate", "--model", folder, "--prompt", QUESTION]
        yield start_row(folder, repository.partition("/")[2], "mlx-lm", command, after=b"=" * 10 + b"\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="GGUF files for every kind of work")
    parser.add_argument("--also", nargs="*", type=Path, default=[], help="GGUF files for prefill and decoding only")
    parser.add_argument("--mlx-lm", metavar="REPOSITORY", help="a checkpoint on which to time mlx-lm's start")
    parser.add_argument("--peer-python", required=True)
    parser.add_argument("--repetitions", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update the docs")
    arguments, measured = parser.parse_args(), []
    for row in rows(arguments):
        print(row.markdown(), flush=True)
        measured.append(row)
    if arguments.write:
        write_docs(measured, HERE.parents[1] / "docs")


if __name__ == "__main__":
    main()
