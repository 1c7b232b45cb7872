"""Large models at true width with a few random layers, as k-quant files: load, decode and check, or time them.

python benchmarks/true_width.py [--layers N] [--peer-python PYTHON] [--folder KEEP] [NAME...]

With an interpreter that has llama-cpp-python, it times both on the same file in turn. llama.cpp runs with and without
flash attention, and its better figure counts.
"""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from sizes import MODELS

import mlx_run

sys.path[:0] = [str(Path(__file__).parents[1] / "tests"), str(Path(__file__).with_name("peers"))]

# A recipe, and enough layers to have each kind in its true share.
FILES = {
    "Phi-3.5-MoE": ("Q3_K_S", 2),
    "GLM-4.7-Flash": ("Q4_K_M", 2),
    "Qwen3.5-35B-A3B": ("Q4_K_M", 4),
    "Qwen3.5-27B": ("Q4_K_M", 4),
    "gemma-4-26B-A4B": ("Q4_K_M", 6),
    "gpt-oss-20b": ("Q4_K_M", 2),
}
PROMPT, STEPS = list(range(10, 42)), 8
TIMED_PROMPT, TIMED_STEPS, REPETITIONS = 512, 32, 3


def shortened(config, layers):
    """The tables are cut to the tokenizer of the tests too: whole, they would outweigh so few layers."""
    from support.tiny import TOKENS

    if "text_config" in config:
        return config | {"text_config": shortened(config["text_config"], layers)}
    types = {"layer_types": config["layer_types"][:layers]} if "layer_types" in config else {}
    return config | types | {"num_hidden_layers": layers, "vocab_size": len(TOKENS)}


def write(name, layers, folder):
    from reference.published import write_k_quant

    recipe, layers = FILES[name][0], layers or FILES[name][1]
    path = folder / f"{name}-{recipe}-{layers}-layers.gguf"
    if not path.exists():
        write_k_quant(path.with_suffix(".part"), shortened(MODELS[name], layers), recipe).rename(path)
    return path


def check(path):
    started = time.perf_counter()
    model = mlx_run.load(path)
    loaded = time.perf_counter() - started
    tokens = list(model.generate(PROMPT, max_tokens=STEPS, temperature=0, ignore_eos=True, draft=False).tokens)
    logits = np.array(model.logits(PROMPT + tokens[:-1]))[-STEPS:]
    # Rounding can swap two near-equal logits, so a decoded token need only be close to the fresh pass's best.
    shortfall = np.median(logits.max(axis=-1) - logits[np.arange(STEPS), tokens]) / logits.std()
    agrees = bool(np.isfinite(logits).all() and shortfall < 0.05)
    print(
        f"{path.stem}: {path.stat().st_size / 1e9:.2f} GB repacked to {model.weight_bytes / 1e9:.2f} GB in "
        f"{loaded:.1f} s; {len(tokens)} decoded tokens {'agree' if agrees else 'DISAGREE'} with a fresh pass"
    )
    model.close()
    return agrees


def race(path, peer_python):
    from compare import start

    prompt = np.random.default_rng(0).integers(6, 250, TIMED_PROMPT).tolist()
    sides = [(sys.executable, "mlx-run"), (peer_python, "llama.cpp"), (peer_python, "llama.cpp-flash")]
    with ExitStack() as stack:
        runners = [start(stack, python, name, path) for python, name in sides]
        times = [[ask("timed", [], prompt, TIMED_STEPS) for ask in runners] for _ in range(REPETITIONS)]
    ours, *peers = np.array([TIMED_PROMPT, TIMED_STEPS]) / np.median(times, axis=0)
    for work, own, peer in zip(("prefill", "decode"), ours, np.max(peers, axis=0), strict=True):
        print(f"{path.stem}, {work}: {own:.1f} tokens/s against llama.cpp's {peer:.1f}: {own / peer:.2f}x", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FILES))
    parser.add_argument("--layers", type=int)
    parser.add_argument("--peer-python")
    parser.add_argument("--folder", type=Path, help="where to keep the files for another run")
    options, results = parser.parse_args(), []
    for name in options.names or FILES:
        with tempfile.TemporaryDirectory() as folder:
            path = write(name, options.layers, options.folder or Path(folder))
            results.append(race(path, options.peer_python) if options.peer_python else check(path))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
