"""Python's time to build one decoding step on a Mac, ours against mlx-lm's: `python benchmarks/host_time.py [NAME...]`.

The sides take turns at true size, after a prompt, inside a function that MLX is exporting: there the real
`mx.fast.metal_kernel` builds its node on any machine. Nothing is evaluated.
"""

import argparse
import time
from statistics import median

import launches
import mac_graph
import mlx.core as mx
from sizes import MODELS

ROUNDS, STEPS, REPLIES = 8, 8, 4


def one_primitive(inputs, shape, dtype):
    """As cheap as can be, which favours mlx-lm: it makes more such calls."""
    return mx.abs(inputs[0]) if shape == inputs[0].shape else mx.zeros(shape, dtype)


def milliseconds(config):
    """For one reply of ours, several of ours, and one of mlx-lm's."""
    own, peer, times = mac_graph.ours(config), mac_graph.mlx_lm(config), [[], [], []]
    for _ in range(ROUNDS):  # each frees the last one's graphs, as evaluating them would, so that memory is reused
        sides, kept = [(own(), 1), (own(REPLIES), REPLIES), (peer(), 1)], []
        for step, replies in sides:
            step(mx.zeros(mac_graph.PROMPT * replies, mx.uint32), 0)
        for position in range(mac_graph.PROMPT, mac_graph.PROMPT + STEPS):
            for (step, replies), taken in zip(sides, times, strict=True):
                tokens, started = mx.zeros(replies, mx.uint32), time.thread_time()
                kept.append(step(tokens, position))
                taken.append(time.thread_time() - started)
    return [1000 * median(taken) for taken in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    names = parser.parse_args().names or MODELS
    for name in names:
        if name.startswith(
            "gemma"
        ):  # first traced inside an export, mlx-lm's shapeless GELU would keep its first shape
            launches.mlx_lm(MODELS[name])
    print(
        f"| Model | mlx-run, ms | {REPLIES} replies | mlx-lm | Ratio | {REPLIES} replies |\n|---|--:|--:|--:|--:|--:|"
    )

    def report(x):
        for name in names:
            with mac_graph.as_on_a_mac(one_primitive):
                one, several, peer = milliseconds(MODELS[name])
            print(f"| {name} | {one:.2f} | {several:.2f} | {peer:.2f} | {one / peer:.2f} | {several / peer:.2f} |")
        return x + 1

    mx.export_function(lambda part: None, report, mx.array(0))


if __name__ == "__main__":
    main()
