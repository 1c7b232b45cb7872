"""Ordinary replies, half prose and half code, with a draft model: against plain decoding, or against llama.cpp.

With --useless, the draft model's guesses are replaced by wrong ones, which shows what a bad source costs.
"""

import argparse
import json
import os
import subprocess
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import mlx_run
from mlx_run.app.engine.drafting.models import ModelSource

QUESTIONS = (
    "Explain why the seasons change.",
    "Write a Python function that merges two sorted lists.",
    "Write a short letter asking a neighbour to water my plants while I am away.",
    "Write a JavaScript class for a queue with a size limit.",
    "What should I think about before buying a used bicycle?",
    "Write a C function that counts the words in a string.",
)


def ours(model, **options):
    def reply(prompt, limit):
        model.forget()
        started = time.perf_counter()
        tokens = model.generate(prompt, max_tokens=limit, **options).tokens
        return time.perf_counter() - started, len(tokens)

    return reply


def llama_cpp(stack, python, path):
    """Greedy, which is its fastest."""
    threads = str(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    command = [python, Path(__file__).parent / "peers/runner.py", "llama.cpp-flash", path, threads]
    process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))

    def reply(prompt, limit):
        print(json.dumps(["reply", prompt, limit]), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    return reply


def spoil_guesses():
    extend = ModelSource.extend

    def spoilt(source, drafts):
        extend(source, drafts)
        for draft in drafts:
            draft.guesses[-1] = (draft.guesses[-1] + 1) % draft.job.sampler.vocab_size

    ModelSource.extend = spoilt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft_model")
    parser.add_argument("--peer-python", help="an interpreter that has llama-cpp-python, built for this machine")
    parser.add_argument("--useless", action="store_true")
    parser.add_argument("--tokens", type=int, default=112)
    arguments = parser.parse_args()
    model, totals = mlx_run.load(arguments.model, draft_model=arguments.draft_model), defaultdict(list)
    prompts = [model.tokenizer.encode_chat([{"role": "user", "content": question}]) for question in QUESTIONS]
    with ExitStack() as stack:
        runners = {"plain": ours(model, temperature=0, draft=False)}
        if arguments.peer_python:
            runners = {"llama.cpp": llama_cpp(stack, arguments.peer_python, arguments.model)}
        runners["drafted, greedy"] = ours(model, temperature=0)
        if arguments.useless:
            spoil_guesses()
        else:
            runners["drafted, at 0.7"] = ours(model, temperature=0.7)
        for reply in runners.values():
            reply(prompts[0][:-8], 12)  # compiles the kernels
        for prompt in prompts:
            for name, reply in runners.items():
                totals[name].append(reply(prompt, arguments.tokens))
    rates = {
        name: sum(count for _, count in runs) / sum(seconds for seconds, _ in runs) for name, runs in totals.items()
    }
    for name, rate in rates.items():
        print(f"{name:16}{rate:7.1f} tokens/s {rate / next(iter(rates.values())):6.3f}x")


if __name__ == "__main__":
    main()
