"""Prefill and decode against another checkout of mlx-run, the two taking turns.

python benchmarks/versions.py CHECKOUT MODEL...
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np


def timed(runner, *arguments):
    print(json.dumps(["timed", *arguments]), file=runner.stdin, flush=True)
    return json.loads(runner.stdout.readline())


def start(python, checkout, model):
    command = [python, checkout / "benchmarks" / "peers" / "runner.py", "mlx-run", model, "0"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="with its own .venv")
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    options = parser.parse_args()
    prompt = list(range(100, 100 + options.prompt))
    for model in options.models:
        with (
            start(sys.executable, Path(__file__).parents[1], model) as ours,
            start(options.checkout / ".venv" / "bin" / "python", options.checkout, model) as theirs,
        ):
            prefill = [[timed(side, [], prompt, 1)[0] for side in (ours, theirs)] for _ in range(4)][1:]
            decode = [[timed(side, [], [100], 16)[1] for side in (ours, theirs)] for _ in range(15)]
        for work, tokens, seconds in (("prefill", options.prompt, prefill), ("decode", 16, decode)):
            new, old = tokens / np.median(seconds, axis=0)
            print(f"{model.stem} {work}: {new:.1f} tokens/s against {old:.1f}, {new / old:.2f}x", flush=True)


if __name__ == "__main__":
    main()
