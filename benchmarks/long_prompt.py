"""Whether a long prompt takes memory for the states alone: `python benchmarks/long_prompt.py MODEL [TOKENS]`.

Reads a prompt and one ten times as long, each in a fresh process, and compares the growth of the peak with the states'.
"""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import mlx.core as mx

import mlx_run
from mlx_run.archs.load.blueprint import plan
from mlx_run.quant.files.checkpoint import open_checkpoint


def megabytes(path, tokens):
    """The peak, and the states."""
    model = mlx_run.load(path)
    model.generate([6 + 37 * i % 250 for i in range(tokens)], max_tokens=1, draft=False)
    peak = mx.get_peak_memory() if sys.platform == "darwin" else resource.getrusage(0).ru_maxrss * 1024
    return peak / 1e6, plan(open_checkpoint(model.path), model._engine.network.ops).cache_bytes(tokens) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", nargs="?", type=int, default=32000)
    options = parser.parse_args()
    lengths = (options.tokens // 10, options.tokens // 10, options.tokens)  # the first compiles the kernels
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        _, short, long = pool.map(megabytes, [options.model] * 3, lengths)
    print(f"From {lengths[0]:,} to {lengths[2]:,} tokens the peak of {short[0]:.0f} MB grows by", end=" ")
    print(f"{long[0] - short[0]:.0f} MB, and the states by {long[1] - short[1]:.0f} MB")


if __name__ == "__main__":
    main()
