"""A table of mlx-run's perplexity, at default settings, beside llama-perplexity's on the same files and tokens.

python benchmarks/perplexity.py TEXT MODEL.gguf... [--chunks N] [--logs FOLDER]
"""

import argparse
import re
import subprocess
from pathlib import Path

import mlx_run
from mlx_run.app.measure.perplexity import measure
from mlx_run.app.system.plaintext import read_text_file

ESTIMATE = re.compile(r"Final estimate: PPL = ([\d.]+)")


def llama_perplexity(model, text, chunks, logs):
    log = logs and logs / f"{model.stem}-{text.stem}-{chunks}.log"
    if log and log.exists() and (found := ESTIMATE.search(log.read_text())):
        return float(found[1])
    command = ["llama-perplexity", "-m", model, "-f", text, "-c", "512", "--chunks", str(chunks)]
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    if log:
        logs.mkdir(parents=True, exist_ok=True)
        log.write_text(output)
    return float(ESTIMATE.search(output)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--chunks", type=int, default=6, help="of 512 tokens")
    parser.add_argument("--dtype", help="instead of the default")
    parser.add_argument("--logs", type=Path, help="a folder that keeps llama-perplexity's output for the next run")
    options = parser.parse_args()
    print("| File | llama-perplexity | mlx-run | Difference |\n|---|---|---|---|")
    for path in options.models:
        theirs, model = (
            llama_perplexity(path, options.text, options.chunks, options.logs),
            mlx_run.load(path, options.dtype),
        )
        ours = measure(model, read_text_file(options.text), chunks=options.chunks).perplexity
        model.close()
        print(f"| {path.stem} | {theirs:.4f} | {ours:.4f} | {ours / theirs - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
