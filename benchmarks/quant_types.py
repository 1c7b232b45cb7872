"""Prefill and decode against llama.cpp for each quantised type, on a few random layers of SmolLM2-1.7B's width.

python benchmarks/quant_types.py --peer-python PYTHON [--avx2] [TYPE...]

With --avx2 our kernels use nothing newer, and the peer must have been built so:
CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_BMI2=ON" pip install llama-cpp-python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import mlx_run
from mlx_run.app.measure import bench
from mlx_run.quant.jit import target
from mlx_run.quant.planes import PLANES

TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", *PLANES]
CONFIG = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192}
CONFIG |= {"num_hidden_layers": 3, "num_attention_heads": 32, "num_key_value_heads": 32}
CONFIG |= {"max_position_embeddings": 8192}
STEPS = 24


def write(path, name):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import tiny
    from support.blocks import random_matrix

    settings, shapes = tiny.wanted_tensors("llama", CONFIG | {"vocab_size": len(tiny.TOKENS)}, is_gguf=True)
    writer = tiny.gguf_writer(path, "llama", settings)
    rows = {size: random_matrix(name, (64, size), 0, 1e-4)[0].runs[0].read() for size in (2048, 8192)}
    for key, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(key, np.ones(shape, np.float32))
        else:
            data = rows[shape[1]][np.arange(shape[0]) % 64]
            writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType[name])
    tiny.finish_gguf(writer)


def compare(path, options):
    """The best of each side's runs, taken in turn: seconds [side, prefill or decode]."""
    runner, threads = Path(__file__).parent / "peers" / "runner.py", len(os.sched_getaffinity(0))
    command = [options.peer_python, runner, "llama.cpp-flash", path, str(threads)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def theirs(*arguments):
            print(json.dumps(["timed", *arguments]), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        model, prompt = mlx_run.load(path), [10 + i % 200 for i in range(options.prompt)]
        sides = (bench.ours(model).timed, theirs)
        runs = [[(side([], prompt, 1)[0], side([], [10], STEPS)[1]) for side in sides] for _ in range(options.runs)]
        model.close()
    return np.min(runs, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TYPE", default=TYPES)
    parser.add_argument("--peer-python", required=True, help="an interpreter that has llama-cpp-python")
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--runs", type=int, default=2)
    options = parser.parse_args()
    if options.avx2:
        avx2 = target.Target(target.host().triple, "haswell", "+avx2,+fma,+f16c,+bmi,+bmi2")
        target.host = lambda: avx2
    print("| Type | Prefill, tokens/s | Against llama.cpp | Decode, tokens/s | Against llama.cpp |")
    print("|---|--:|--:|--:|--:|")
    for name in options.names:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "model.gguf"), name)
            ours, theirs = compare(path, options)
        cells = zip(np.array([options.prompt, STEPS]) / ours, theirs / ours, strict=True)
        print(f"| {name} |", *(f"{rate:.0f} | {ratio:.2f}x |" for rate, ratio in cells), flush=True)


if __name__ == "__main__":
    main()
