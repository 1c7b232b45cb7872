"""A file with a mixture of types, on the graph that a Mac runs."""

import json

import mlx.core as mx
import numpy as np
import pytest
from support import tiny
from support.blocks import Type, random_matrix

import mlx_run
from mlx_run.app.cli import run
from mlx_run.app.library.installed import installed
from mlx_run.archs.load.blueprint import fits_float16
from mlx_run.archs.ops import devices
from mlx_run.quant.files.checkpoint import open_checkpoint
from mlx_run.quant.metal import race
from mlx_run.quant.metal.products import MetalProducts
from mlx_run.quant.planes import PLANES, Planes

TYPES = {"token_embd": "Q6_K", "output": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q4_K", "attn_v": "Q6_K"}
SETTINGS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "embedding_multiplier": 3.0}
IDS = list(range(7, 40))


def write(path, decoded=False):
    """Granite, for its experts and its scaled embedding and head."""
    values = tiny.COMMON | tiny.SETTINGS["granitemoe"] | SETTINGS | {"model_type": "granitemoe"}
    config, shapes = tiny.wanted_tensors("granitemoe", values, is_gguf=True)
    writer = tiny.gguf_writer(path, "granitemoe", config)
    for seed, (name, shape) in enumerate(shapes.items()):
        if len(shape) == 1 or "gate_inp" in name:
            writer.add_tensor(name, tiny.random_tensor(np.random.default_rng(seed), name, shape))
            continue
        kind = TYPES.get(name.split(".")[-2], "Q3_K")
        matrix, numbers = random_matrix(kind, shape, seed, size=2e-4)
        blocks = matrix.runs[0].tensor.data.reshape(*shape[:-1], -1)
        writer.add_tensor(name, numbers if decoded else blocks, raw_dtype=None if decoded else Type[kind])
    tiny.finish_gguf(writer)
    return path


def test_the_logits_are_those_of_the_decoded_weights_and_no_twin_runs(no_fallback, monkeypatch, tmp_path):
    model = mlx_run.load(write(tmp_path / "mixed.gguf"), "float32")
    prompts = (IDS, IDS[:1])
    for ids in prompts:
        model.logits(ids)  # the checks use the twin
    monkeypatch.setattr(Planes, "decode", None)
    got = [np.array(model.logits(ids)) for ids in prompts]
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    want = np.array(mlx_run.load(write(tmp_path / "decoded.gguf", decoded=True), "float32").logits(IDS))
    for logits in got:
        np.testing.assert_allclose(logits, want[: len(logits)], atol=1e-4 * want.std())


def test_replayed_steps_on_planes_give_the_same_reply(replaying, no_fallback, tmp_path):
    model = mlx_run.load(write(tmp_path / "mixed.gguf"), "float32")
    reply = model.generate(IDS[:1], max_tokens=4, temperature=0, ignore_eos=True, draft=False)
    assert np.array(model.logits(IDS[:1] + reply.tokens[:-1])).argmax(-1).tolist() == reply.tokens


@pytest.mark.parametrize(
    ("ratio", "forms"),
    [
        (0.9, {"Q3_K planes", "Q4_K planes", "Q6_K planes"}),
        (1.1, {"Q3_K planes", "4-bit group 32", "Q6_K planes"}),
        (2, {"nvfp4", "4-bit group 32", "8-bit group 64"}),
    ],
)
def test_inspect_shows_the_outcome_of_the_race(monkeypatch, tmp_path, capsys, ratio, forms):
    monkeypatch.setattr(devices, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(devices, "uses_metal_kernels", lambda: True)
    for name in ("Q3_K", "Q4_K", "Q6_K"):
        race.remember(PLANES[name], mx.bfloat16, race.Times(ratio, ratio, 1, 1))
    assert run(["inspect", str(write(tmp_path / "mixed.gguf")), "--dtype", "bfloat16", "--json"]) == 0
    types = json.loads(capsys.readouterr().out)["tensor_types"]
    assert {each["form"] for each in types if each["kind"] != "F32"} == forms


def test_naming_listing_and_converting_never_race_and_the_list_follows_a_new_result(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "uses_cpu_kernels", lambda: False)
    monkeypatch.setattr(devices, "uses_metal_kernels", lambda: True)
    monkeypatch.setattr(MetalProducts, "race", None)
    path = str(write(tmp_path / "mixed.gguf"))
    assert run(["alias", "mixed", path]) == run(["convert", path, str(tmp_path / "out")]) == 0
    before = next(model for model in installed() if model.name == "mixed")
    race.remember(
        PLANES["Q3_K"], devices.choose_dtype(None, fits_float16(open_checkpoint(tmp_path / "mixed.gguf"))), race.FAILED
    )
    after = next(model for model in installed() if model.name == "mixed")
    assert 0 < before.needed_bytes < after.needed_bytes
