"""Phi-3.5-MoE as Q3_K_S and GLM-4.7-Flash as Q4_K_M, at true width with a few random layers: load, decode and check.

python benchmarks/true_width.py [--layers N] [NAME...]
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mlx_run

RECIPES = {"Phi-3.5-MoE": "Q3_K_S", "GLM-4.7-Flash": "Q4_K_M"}
PROMPT, STEPS = list(range(10, 42)), 8


def check(name, layers, folder):
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from reference.published import PUBLISHED, write_k_quant

    path = write_k_quant(folder / "model.gguf", PUBLISHED[name] | {"num_hidden_layers": layers}, RECIPES[name])
    started = time.perf_counter()
    model = mlx_run.load(path)
    loaded = time.perf_counter() - started
    tokens = list(model.generate(PROMPT, max_tokens=STEPS, temperature=0, ignore_eos=True, draft=False).tokens)
    logits = np.array(model.logits(PROMPT + tokens[:-1]))[-STEPS:]
    # Rounding can swap two near-equal logits, so a decoded token need only be close to the fresh pass's best.
    shortfall = np.median(logits.max(axis=-1) - logits[np.arange(STEPS), tokens]) / logits.std()
    agrees = bool(np.isfinite(logits).all() and shortfall < 0.05)
    print(
        f"{name} {RECIPES[name]}, {layers} layers: {path.stat().st_size / 1e9:.2f} GB repacked to "
        f"{model.weight_bytes / 1e9:.2f} GB in {loaded:.1f} s; {len(tokens)} decoded tokens "
        f"{'agree' if agrees else 'DISAGREE'} with a fresh pass"
    )
    model.close()
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=" or ".join(RECIPES))
    parser.add_argument("--layers", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [check(name, options.layers, Path(folder)) for name in options.names or RECIPES]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
