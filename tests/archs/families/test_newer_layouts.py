"""Towers, Ollama's spellings and early files of the families that came after Llama's."""

import json

import numpy as np
import pytest
from reference.cases import CASES, weights_of
from reference.checks import assert_gives_expected, errors, logits_of
from reference.files import Gguf, case_folder, in_type, llama_cpp, write_folder
from support import tiny

import mlx_run
from mlx_run.app.convert.conversion import convert
from mlx_run.archs.families import llama
from mlx_run.archs.load.blueprint import plan
from mlx_run.archs.ops.devices import choose_ops
from mlx_run.quant.files.checkpoint import open_checkpoint

TOWER = np.ones((96, 64), np.float16)


@pytest.fixture
def check(tmp_path):
    def check(file, name, without=(), **renames):
        file.keys = {key: value for key, value in file.keys.items() if not key.startswith(without)}
        for old, new in renames.items():
            file.tensors = {each.replace(old, new): values for each, values in file.tensors.items()}
        file.tensors |= {"v.blk.0.attn_q.weight": TOWER, "a.conv1d.0.weight": TOWER, "mm.0.weight": TOWER}
        file.tensors["model.vision_tower.std_bias"] = TOWER
        assert_gives_expected(mlx_run.load(file.write(tmp_path / "blob"), "float32"), name)

    return check


def blueprint_of(path):
    return plan(open_checkpoint(path), choose_ops("float32"))


@pytest.mark.parametrize(
    ("name", "wrapper", "prefix", "tower"),
    [
        ("qwen35moe", "qwen3_5_moe", "model.language_model.", "model.visual.blocks.0.mlp"),
        ("gemma3", "gemma3", "language_model.model.", "vision_tower.vision_model.head"),
        ("gemma4", "gemma4", "model.language_model.", "model.audio_tower.layers.0"),
        ("mistral3", "mistral3", "language_model.model.", "multi_modal_projector.linear_1"),
        ("mistral-wide-heads", "mistral3", "language_model.model.", "vision_tower.ln_pre"),
    ],
)
def test_towers_are_neither_loaded_nor_counted(tmp_path, name, wrapper, prefix, tower):
    weights = {each.replace("model.", prefix, each.startswith("model.")): x for each, x in weights_of(name).items()}
    config = {"model_type": wrapper, "text_config": CASES[name].config, "tie_word_embeddings": True}
    folder = write_folder(tmp_path / "both", config, weights | {f"{tower}.weight": TOWER})
    assert_gives_expected(mlx_run.load(folder, "float32"), name)
    both, alone = blueprint_of(folder), blueprint_of(write_folder(tmp_path, CASES[name].config, weights_of(name)))
    assert (both.weight_bytes, both.parameters) == (alone.weight_bytes, alone.parameters)


def test_qwen35_from_ollama_with_its_head(tmp_path, check):
    file, weights = llama_cpp("qwen35moe"), weights_of("qwen35moe")
    file.keys |= {"block_count": 2, "attention.head_count_kv": [0, 2], "ssm.v_head_reordered": True}
    dropped = ("blk.2.nextn", "blk.2.ffn_gate_exps", "blk.2.ffn_up_exps", "blk.2.ffn_down_exps")
    file.tensors = {name: values for name, values in file.tensors.items() if not name.startswith(dropped)}
    file.tensors |= {
        name: x
        for name, x in weights.items()
        if name.startswith("mtp.") and (".experts." in name or "layers" not in name)
    }
    check(
        file,
        "qwen35moe",
        ("nextn", "full_attention", "expert_feed", "expert_shared"),
        **{"ssm_dt.bias": "ssm_dt", "blk.2.": "mtp.layers.0."},
    )
    theirs, usual = (
        blueprint_of(path).draft_head.bound
        for path in (tmp_path / "blob", llama_cpp("qwen35moe").write(tmp_path / "m"))
    )
    assert theirs.keys() == usual.keys()
    assert all(np.allclose(theirs[name].floats(), usual[name].floats(), atol=1e-6) for name in usual)


def test_qwen3next_that_ollama_labels_as_qwen35moe(check):
    file = llama_cpp("qwen3next")
    file.architecture, file.keys["ssm.v_head_reordered"] = "qwen35moe", True
    check(file, "qwen3next")


def test_early_qwen3next_with_one_grouped_projection_and_a_flat_gate(check):
    file = llama_cpp("qwen3next")
    del file.tensors["blk.0.attn_qkv.weight"], file.tensors["blk.0.attn_gate.weight"]
    file.tensors["blk.0.ssm_in.weight"] = weights_of("qwen3next")["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    file.tensors |= {name: values.ravel() for name, values in file.tensors.items() if "gate_inp_shexp" in name}
    check(file, "qwen3next")


def test_gemma3_from_ollama_without_its_ropes_and_with_a_short_context(check):
    file = llama_cpp("gemma3-27b")
    file.keys["context_length"] = 8192
    check(file, "gemma3-27b", ("rope.",))


def test_gemma3_from_ollama_with_its_own_keys(check):
    file = llama_cpp("gemma3")
    file.keys |= {"rope.local.freq_base": 100.0, "rope.global.freq_base": 5000.0, "final_logit_softcapping": 30.0}
    check(file, "gemma3", ("rope.freq_base",))


def test_a_gemma3_without_a_window_is_global_throughout_and_keeps_its_cap(tmp_path):
    file = llama_cpp("gemma3")
    del file.keys["attention.sliding_window"], file.keys["attention.sliding_window_pattern"]
    file.keys["final_logit_softcapping"] = 2.0
    config = blueprint_of(file.write(tmp_path / "blob")).config
    assert (config.slides, config.final_logit_softcapping) == ([False, False], 2.0)


def test_gemma4_from_ollama_with_split_experts(check):
    file = llama_cpp("gemma4-moe")
    for name in [name for name in file.tensors if "gate_up_exps" in name]:
        halves = np.split(file.tensors.pop(name), 2, axis=1)
        file.tensors |= {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves, strict=True)}
    check(file, "gemma4-moe", **{"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"})


def test_gemma4_with_keys_in_layers_that_share(check):
    file = llama_cpp("gemma4")
    file.tensors |= {f"blk.3.attn_{part}.weight": TOWER for part in ("k", "v", "k_norm")}
    check(file, "gemma4")


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_gemma4_never_writes_the_tokens_that_its_maker_suppresses(tmp_path, kernels, source):
    plain = logits_of(path := case_folder(tmp_path / "in", "gemma4"))
    suppressed = sorted({*plain.argmax(-1).tolist()})
    (path / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    if source == "gguf":
        file = llama_cpp("gemma4")
        file.keys["tokenizer.ggml.suppress_tokens"] = suppressed
        convert(file.write(tmp_path / "blob"), path := tmp_path / "out", dtype="float32")
    logits = logits_of(path)
    assert (logits[:, suppressed] == -CASES["gemma4"].config["final_logit_softcapping"]).all()
    assert errors(np.delete(logits, suppressed, 1), np.delete(plain, suppressed, 1)).max() < 1e-4


def test_gptoss_in_ollamas_first_files(check):
    file, tensors = llama_cpp("gptoss"), {}
    for name, values in file.tensors.items():
        if "attn_q." in name:
            tensors[name.replace("_q.", "_qkv.")] = np.concatenate(
                [file.tensors[name.replace("_q.", f"_{x}.")] for x in "qkv"]
            )
        elif "gate_exps" in name:
            in_turn = np.stack([values, file.tensors[name.replace("gate", "up")]], axis=2)
            tensors[name.replace("gate", "gate_up")] = in_turn.reshape(8, 64, *values.shape[2:])
        elif not any(part in name for part in ("attn_k.", "attn_v.", "up_exps")):
            tensors[name] = values
    renames = {"attn_output": "attn_out", "post_attention_norm": "ffn_norm", "sinks.weight": "sinks"}
    check(Gguf("gptoss", file.keys, tensors), "gptoss", ("rope.scaling.type",), **renames)


def test_mistral3_from_ollama(check):
    file = llama_cpp("mistral3")
    file.keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.3}
    check(file, "mistral3", ("rope.scaling.yarn", "attention.temperature"))


def test_early_mixtral_with_a_tensor_for_each_expert(check):
    file = llama_cpp("mixtral")
    for name in [name for name in file.tensors if "_exps" in name]:
        file.tensors |= {name.replace("_exps", f".{i}"): each for i, each in enumerate(file.tensors.pop(name))}
    check(file, "mixtral")


def test_lfm2_from_ollama(check):
    check(llama_cpp("lfm2"), "lfm2", token_embd_norm="output_norm")


def test_granite_with_a_count_of_key_heads_for_each_layer(check):
    file = llama_cpp("granite")
    file.keys |= {"attention.head_count_kv": [2, 2], "feed_forward_length": [128, 128], "rope.scaling.finetuned": True}
    check(file, "granite")


@pytest.mark.parametrize(
    ("vocabulary", "base", "window"),
    [(32000, 1e4, 4096), (32002, 1e4, 4096), (32000, 1e6, None), (128256, 5e5, None)],
    ids=["Mistral v0.1", "a fine-tune", "Mistral v0.2", "Llama 3"],
)
def test_the_first_mistral_as_gguf_gets_its_window(tmp_path, vocabulary, base, window):
    keys = {"context_length": 32768, "embedding_length": 4096, "feed_forward_length": 14336, "block_count": 32}
    keys |= {"attention.head_count": 32, "attention.head_count_kv": 8, "rope.freq_base": base}
    file = Gguf("llama", keys, {"token_embd.weight": np.zeros((vocabulary, 2), np.float16)})
    assert llama.Settings.read(open_checkpoint(file.write(tmp_path / "blob"))).sliding_window == window


def test_an_added_yarn_lengthens_the_context(tmp_path):
    folder = tiny.write_tiny(tmp_path, "qwen3", max_position_embeddings=80, rope_scaling=tiny.YARN)
    assert blueprint_of(folder).context_length == 32 * 64


def test_a_quantised_qwen35_is_put_back_in_order_without_rounding_again(tmp_path):
    source = llama_cpp("qwen35").write(tmp_path / "in.gguf", in_type("Q4_1"))
    convert(source, tmp_path / "out", dtype="float32")
    assert errors(logits_of(tmp_path / "out"), logits_of(source)).max() < 1e-4
    assert blueprint_of(tmp_path / "out").predictor_bytes == blueprint_of(source).predictor_bytes > 0


def test_gemma_is_saved_in_a_type_that_holds_its_activations(tmp_path):
    convert(llama_cpp("gemma3").write(tmp_path / "in.gguf"), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_multi_token_head_in_a_file_of_its_own(tmp_path):
    trunk, head = llama_cpp("qwen35"), llama_cpp("qwen35")
    whole = mlx_run.load(trunk.write(tmp_path / "whole.gguf"))
    trunk.keys |= {"block_count": 2, "nextn_predict_layers": 0}
    trunk.tensors = {name: values for name, values in trunk.tensors.items() if not name.startswith("blk.2.")}
    head.tensors = {name: values for name, values in head.tensors.items() if not name.startswith(("blk.0.", "blk.1."))}
    trunk, head = trunk.write(tmp_path / "trunk.gguf"), head.write(tmp_path / "mtp-head.gguf")
    assert mlx_run.load(trunk).weight_bytes < mlx_run.load(trunk, draft_model=head).weight_bytes == whole.weight_bytes
    with pytest.raises(mlx_run.Error, match="--draft-model"):
        mlx_run.load(head)
    with pytest.raises(mlx_run.Error, match="another model"):
        mlx_run.load(llama_cpp("llama").write(tmp_path / "other.gguf"), draft_model=head)
