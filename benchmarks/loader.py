"""The loader's rate in file bytes, from the disk's cache, on one thread and on two. A Mac runs the same code.

python benchmarks/loader.py [TYPE...]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import gguf
import mlx.core as mx
import numpy as np

from mlx_run.archs.ops.devices import choose_ops
from mlx_run.quant.files.checkpoint import open_checkpoint
from mlx_run.quant.files.matrices import Matrix
from mlx_run.quant.planes import PLANES
from mlx_run.quant.repack import filling

SHAPE = (16384, 4096)


def write(path, name):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.blocks import random_matrix
    from support.tiny import finish_gguf

    rows = random_matrix(name, (64, SHAPE[1]), 0)[0].runs[0].read()
    writer = gguf.GGUFWriter(path, "none")
    writer.add_tensor("weight", np.tile(rows, (SHAPE[0] // 64, 1)), raw_dtype=gguf.GGMLQuantizationType[name])
    finish_gguf(writer)
    return open_checkpoint(path).tensors["weight"]


def seconds(tensor, form, threads, ops):
    filling.THREADS, started = threads, time.perf_counter()
    packed = filling.Repacker(ops).make(Matrix.of(tensor), form, ops.dtype)
    elapsed = time.perf_counter() - started
    del packed
    mx.clear_cache()  # each run pays for fresh pages, as a real load does
    return elapsed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*PLANES, "MXFP4", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
    ops = choose_ops("bfloat16")
    print("| Type | Becomes | Bits a weight | One thread, MB/s | Two threads |\n|---|---|--:|--:|--:|")
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            tensor = write(Path(folder, "tensor.gguf"), name)
            planes = tensor.type.planes
            for form in [planes] if planes and not planes.wider_is_exact else filter(None, (planes, tensor.type.form)):
                one, two = np.min([[seconds(tensor, form, n, ops) for n in (1, 2)] for _ in range(5)], axis=0)
                bits = form.row_bytes(256, ops.dtype) / 32
                print(f"| {name} | {form} | {bits:.2f} | {tensor.nbytes / one / 1e6:.0f} | {one / two:.2f}x |")


if __name__ == "__main__":
    main()
