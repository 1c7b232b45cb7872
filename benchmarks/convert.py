"""Time and peak memory of `mlx-run convert`, beside gguf.dequantize + mx.quantize, and mlx-lm's answer from the result.

python benchmarks/convert.py MODEL.gguf
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASELINE = """
import sys, gguf, mlx.core as mx
arrays = {}
for tensor in gguf.GGUFReader(sys.argv[1]).tensors:
    values = mx.array(gguf.dequantize(tensor.data, tensor.tensor_type)).astype(mx.float16)
    parts = mx.quantize(values, 64, 4) if values.ndim > 1 else [values]
    mx.eval(parts)
    arrays |= {f"{tensor.name}.{index}": part for index, part in enumerate(parts)}
mx.save_safetensors(sys.argv[2], arrays)
"""


def measured(*arguments):
    """Seconds and peak bytes of a whole Python process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("A run failed.")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def answer(folder, tokens):
    import mlx_lm

    model, tokenizer = mlx_lm.load(str(folder))
    # Short and raw: on Linux, mlx-lm takes seconds for each token.
    return mlx_lm.generate(model, tokenizer, "The capital of France is", max_tokens=tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--runs", type=int, default=3, help="of mlx-run convert, of which the median counts")
    parser.add_argument("--tokens", type=int, default=2, help="for mlx-lm to generate; 0 skips it")
    parser.add_argument("--no-baseline", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        out, runs = Path(temporary, "converted"), []
        for _ in range(options.runs):
            shutil.rmtree(out, ignore_errors=True)
            runs.append(measured("-m", "mlx_run", "convert", options.model, out))
        seconds, peak = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
        print(f"mlx-run convert: {seconds:.2f} s, {peak / 1e6:.0f} MB", flush=True)
        if not options.no_baseline:
            theirs, peak = measured("-c", BASELINE, options.model, Path(temporary, "baseline.safetensors"))
            print(
                f"gguf.dequantize + mx.quantize: {theirs:.2f} s, {peak / 1e6:.0f} MB ({theirs / seconds:.1f}x as long)"
            )
        if options.tokens:
            print(f"mlx_lm.generate: The capital of France is{answer(out, options.tokens)}")


if __name__ == "__main__":
    main()
