"""Whole-process times of `--help`, of `models` on 50 models and of `inspect` on a 20 GB file.

The model has a real-sized header (150k tokens and as many merges) and a hole where its weights would be.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

MODELS, RUNS = 50, 5
VOCABULARY, LAYERS, WIDTH, KEYS, INNER = 151_936, 77, 5120, 1024, 25_600


def write_model(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(32_768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(40)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"t{number}" for number in range(VOCABULARY)])
    writer.add_token_merges([f"t {number}" for number in range(VOCABULARY)])
    layer = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "attn_q": (WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
    layer |= {"attn_k": (KEYS, WIDTH), "attn_v": (KEYS, WIDTH), "ffn_down": (WIDTH, INNER)}
    layer |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH)}
    shapes = {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    total = 0
    for name, shape in (shapes | {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,)}).items():
        kind = gguf.GGMLQuantizationType.Q4_K if len(shape) > 1 else gguf.GGMLQuantizationType.F32
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, kind)
        total += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + writer.data_alignment + total)


def seconds(home: Path, *arguments: str) -> float:
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mlx_run", *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        model = home / "model.gguf"
        write_model(model)
        for number in range(MODELS):
            repository = home / f".lmstudio/models/publisher/model-{number}"
            repository.mkdir(parents=True)
            (repository / "model-Q4_K_S.gguf").hardlink_to(model)
        print(f"{seconds(home, 'models'):.2f} s  models, {MODELS} models never seen before")
        for title, arguments in {
            f"models, {MODELS} models": ["models"],
            f"inspect, {model.stat().st_size / 1e9:.1f} GB": ["inspect", str(model)],
            "--help": ["--help"],
        }.items():
            print(f"{statistics.median(seconds(home, *arguments) for _ in range(RUNS)):.2f} s  {title}")


if __name__ == "__main__":
    main()
