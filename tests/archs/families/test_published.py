"""The published models at their true sizes, and trained weights through families that have no small model."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from reference.published import PUBLISHED, family_of

import mlx_run
from mlx_run.archs.load.blueprint import Blueprint
from mlx_run.archs.ops.plain import Ops
from mlx_run.quant.files.checkpoint import Checkpoint

PARAMETERS = {
    "Phi-3-mini-4k": 3.82e9,
    "Phi-4-mini": 3.84e9,
    "Phi-3-small-8k": 7.39e9,
    "Phi-3.5-MoE": 41.87e9,
    "SantaCoder": 1.12e9,
    "StarCoder": 15.52e9,
    "GLM-4.7-Flash": 29.94e9,  # without its multi-token prediction layer
    "Qwen3.5-27B": 26.9e9,
    "Gemma-4-26B-A4B": 25.23e9,
    "gpt-oss-20b": 20.91e9,
}


def outline(name):
    config = PUBLISHED[name]
    return Blueprint(Checkpoint(Path(name), False, config, {}), family_of(config), Ops(mx.bfloat16))


@pytest.mark.parametrize("name", PUBLISHED)
def test_builds_without_allocating_and_has_the_published_size(name):
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    blueprint = outline(name)
    assert round(blueprint.parameters, -7) == PARAMETERS[name]
    assert blueprint.weight_bytes == pytest.approx(2 * PARAMETERS[name], rel=0.01)
    assert mx.get_peak_memory() - before < 10e6


def test_cached_values_for_each_token_and_layer():
    assert outline("GLM-4.7-Flash").cache_bytes(10_240) == 10_240 * 47 * 576 * 2
    assert outline("StarCoder").cache_bytes(8192) == 8192 * 40 * (128 + 128) * 2
    recurrent = 48 * (48 * 128 * 128 * 4 + 3 * 10240 * 2)
    assert outline("Qwen3.5-27B").cache_bytes(1024) == 2 * recurrent + 1024 * 16 * 8 * 256 * 2


def relaid(folder, source, config, weights):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    mx.save_safetensors(str(folder / "model.safetensors"), {k: mx.contiguous(v) for k, v in weights.items()})
    return mlx_run.load(folder)


def test_gpt2_as_gpt_bigcode(tmp_path, hub_folder):
    source, weights = hub_folder("openai-community/gpt2"), {}
    for name, values in mx.load(str(source / "model.safetensors")).items():
        if name.endswith(".weight") and ".c_" in name:  # GPT-2 stores [inputs, outputs]
            values = values.T
        if "c_attn" in name:
            values = values.reshape(3, 12, -1).swapaxes(0, 1).reshape(values.shape)
        weights[f"transformer.{name}"] = values.astype(mx.float16)
    model = relaid(tmp_path, source, {"model_type": "gpt_bigcode", "multi_query": False}, weights)
    reply = model.generate("Alan Turing theorized that computers would one day become", max_tokens=8, temperature=0)
    assert reply.text == " the most powerful machines on the planet."  # as transformers continues it


def test_smollm2_as_phi3(tmp_path, trained_folder, trained_model):
    weights = mx.load(str(trained_folder / "model.safetensors"))
    joins = {"self_attn.qkv": ("self_attn.q", "self_attn.k", "self_attn.v"), "mlp.gate_up": ("mlp.gate", "mlp.up")}
    for layer in range(30):
        for joined, parts in joins.items():
            arrays = [weights.pop(f"model.layers.{layer}.{part}_proj.weight") for part in parts]
            weights[f"model.layers.{layer}.{joined}_proj.weight"] = mx.concatenate(arrays)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    original, ours = (
        model.chat(question, max_tokens=16, temperature=0).text
        for model in (trained_model, relaid(tmp_path, trained_folder, {"model_type": "phi3"}, weights))
    )
    assert ours == original
    assert "Paris" in ours
