"""A table of mlx-run's perplexity beside llama.cpp's on the same files and tokens.

python benchmarks/perplexity.py MODEL.gguf... --text FILE... [--chunks N] [--peer-python PYTHON] [--logs FOLDER]
                                [--like-a-mac bfloat16 float16]

The peer is llama-perplexity or, with --peer-python, the same library and method through llama-cpp-python.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np

import mlx_run
from mlx_run.app.measure.perplexity import measure

ESTIMATE = re.compile(r"Final estimate: PPL = ([\d.]+)")
BY_BINDING = """
import os, sys, llama_cpp, numpy as np
threads = len(os.sched_getaffinity(0))
model = llama_cpp.Llama(
    sys.argv[1], n_ctx=512, logits_all=True, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False
)
bos, ids = model.tokenize(b""), model.tokenize(open(sys.argv[2], "rb").read().removesuffix(b"\\n"))
surprisals = []
for chunk in range(min(len(ids) // 512, int(sys.argv[3]))):
    tokens = bos + ids[512 * chunk + len(bos) : 512 * (chunk + 1)]
    model.reset()
    model.eval(tokens)
    logits = model.scores[256:511] - model.scores[256:511].max(axis=1, keepdims=True)
    surprisals += list(np.log(np.exp(logits).sum(axis=1, dtype=float)) - logits[range(255), tokens[257:]])
print(f"Final estimate: PPL = {np.exp(np.mean(surprisals)):.4f}")
"""


def peers(model, text, options):
    log = options.logs and options.logs / f"{model.stem}-{options.text[0].stem}-{options.chunks}.log"
    if log and log.exists() and (found := ESTIMATE.search(log.read_text())):
        return float(found[1])
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, end="", file=file, flush=True)
        command = ["llama-perplexity", "-m", model, "-f", file.name, "-c", "512", "--chunks", str(options.chunks)]
        if options.peer_python:
            command = [options.peer_python, "-c", BY_BINDING, model, file.name, str(options.chunks)]
        output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    if log:
        options.logs.mkdir(parents=True, exist_ok=True)
        log.write_text(output)
    return float(ESTIMATE.search(output)[1])


def load_like_a_mac(path, name):
    """The CPU kernels with a Mac's roundings: Q4_K's scales, the cache, and each product's input and output."""
    from mlx_run.archs.ops.cpu.ops import CpuOps
    from mlx_run.quant.files.decoders import widen
    from mlx_run.quant.files.stored_types import BF16, F16
    from mlx_run.quant.repack.bits import narrow

    stored = {"bfloat16": BF16, "float16": F16}[name]

    def rounded(x):
        return widen(narrow(np.ascontiguousarray(x), stored), stored)

    class Rounding(CpuOps):
        def slowdown(self, form):
            return 1

        def product(self, x, operands, out, *more, **options):
            if operands[0].is_float32:  # a router
                return super().product(x, operands, out, *more, **options)
            np.asarray(out)[...] = rounded(super().product(rounded(x), operands, out, *more, **options))
            return out

        def operands(self, weights):
            operands = super().operands(weights)
            operands[0].is_float32 = weights[0].codes.dtype == mx.float32
            return operands

    with patch("mlx_run.archs.ops.cpu.ops.CpuOps", lambda dtype, **_: Rounding(dtype)):
        return mlx_run.load(path, name)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="files to read in turn")
    parser.add_argument("--chunks", type=int, default=40, help="of 512 tokens")
    parser.add_argument("--like-a-mac", nargs="*", default=[], metavar="DTYPE", help="also with these roundings")
    parser.add_argument("--peer-python", help="an interpreter that has llama-cpp-python")
    parser.add_argument("--logs", type=Path, help="a folder that keeps the peer's output for the next run")
    options = parser.parse_args()
    text = "".join(file.read_text("utf-8") for file in options.text)
    print("| File | llama.cpp | mlx-run |", *(f"Like a Mac in {name} |" for name in options.like_a_mac))
    for path in options.models:
        print(f"| {path.stem} | {(theirs := peers(path, text, options)):.4f} |", end="", flush=True)
        for dtype in (None, *options.like_a_mac):
            model = load_like_a_mac(path, dtype) if dtype else mlx_run.load(path)
            ours = measure(model, text, chunks=options.chunks).perplexity
            model.close()
            print(f" {ours:.4f} ({ours / theirs - 1:+.2%}) |", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
