"""The other ways in which converters have laid out the same models."""

import gguf
import numpy as np
import pytest
from reference.cases import CASES, weights_of
from reference.checks import assert_gives_expected, errors, logits_of
from reference.files import case_folder, in_type, llama_cpp, write_folder

import mlx_run
from mlx_run.app.library.summary import summarise


@pytest.fixture
def check(tmp_path, kernels):
    return lambda file, name: assert_gives_expected(mlx_run.load(file.write(tmp_path / "blob"), "float32"), name)


def renamed(tensors, old, new):
    return {name.replace(old, new): values for name, values in tensors.items()}


def ollama_glm(name, *, joined):
    """Under its own architecture, where the two pairs of length keys swap meanings. Its first files join k and v."""
    file = llama_cpp(name)
    file.architecture = "glm4moelite"
    file.keys |= {"attention.head_count_kv": 4, "expert_gating_func": 2}
    file.keys |= {"attention.q_lora_rank": CASES[name].config["q_lora_rank"] or 0}
    for key in ("attention.key_length", "attention.value_length"):
        file.keys[key], file.keys[f"{key}_mla"] = file.keys[f"{key}_mla"], file.keys[key]
    if joined:
        file.keys = {key: value for key, value in file.keys.items() if "_mla" not in key and "group" not in key}
        for layer in range(2):
            del file.tensors[f"blk.{layer}.attn_k_b.weight"], file.tensors[f"blk.{layer}.attn_v_b.weight"]
            stored = weights_of(name)[f"model.layers.{layer}.self_attn.kv_b_proj.weight"]
            file.tensors[f"blk.{layer}.attn_kv_b.weight"] = stored
    return file


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize("name", ["glm", "glm-lite"])
def test_glm_from_ollama(check, name, joined):
    check(ollama_glm(name, joined=joined), name)


def test_glm_under_other_names(check):
    file = ollama_glm("glm-lite", joined=False)
    file.tensors = renamed(renamed(file.tensors, "attn_output", "attn_out"), "exp_probs_b.bias", "exp_probs_b")
    check(file, "glm-lite")


def test_glm_with_both_forms_of_its_up_projection(check):
    file = llama_cpp("glm-lite")
    file.tensors |= ollama_glm("glm-lite", joined=True).tensors
    check(file, "glm-lite")


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_glm_with_a_quantised_joined_projection(tmp_path, kernels, kind):
    """Its key half is transposed, and so quantised again: that must add little to the file's own error."""
    file, quantise = ollama_glm("glm", joined=True), in_type(kind)
    original = logits_of(file.write(tmp_path / "original"))
    got = logits_of(file.write(tmp_path / "packed", lambda name, values: "kv_b" in name and quantise(name, values)))
    for name in [name for name in file.tensors if "kv_b" in name]:
        file.tensors[name] = gguf.dequantize(*quantise(name, file.tensors[name]))
    decoded = logits_of(file.write(tmp_path / "decoded"))
    allowed = {"Q8_0": 1, "Q4_0": 0.1}[kind]
    assert np.median(errors(got, decoded)) < allowed * np.median(errors(decoded, original))


@pytest.mark.parametrize("name", ["glm-lite", "qwen3moe", "granitemoe"])
def test_gguf_with_gate_and_up_experts_joined(check, name):
    file = llama_cpp(name)
    for gate in [each for each in file.tensors if "gate_exps" in each]:
        halves = file.tensors.pop(gate), file.tensors.pop(gate.replace("gate", "up"))
        file.tensors[gate.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
    check(file, name)


@pytest.mark.parametrize("name", ["glm-lite", "qwen3moe"])
def test_safetensors_with_experts_as_transformers_holds_them_in_memory(tmp_path, name):
    weights = weights_of(name)
    for prefix in {each.partition(".experts.")[0] + ".experts" for each in weights if ".experts." in each}:
        gate, up, down = (
            np.stack([weights.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], axis=1), f"{prefix}.down_proj": down}
    assert_gives_expected(mlx_run.load(write_folder(tmp_path, CASES[name].config, weights), "float32"), name)


def test_glm_skips_its_multi_token_prediction_layer(tmp_path, check):
    weights = weights_of("glm-lite")
    extra = {name.replace("layers.1.", "layers.2."): values for name, values in weights.items()}
    extra["model.layers.2.eh_proj.weight"] = np.ones((64, 128), np.float16)
    config = CASES["glm-lite"].config | {"num_nextn_predict_layers": 1}
    assert_gives_expected(mlx_run.load(write_folder(tmp_path, config, weights | extra), "float32"), "glm-lite")

    file = llama_cpp("glm-lite")
    file.keys |= {"block_count": 3, "nextn_predict_layers": 1}
    file.tensors |= renamed(file.tensors, "blk.1.", "blk.2.") | {"blk.2.nextn.enorm.weight": np.ones(64)}
    check(file, "glm-lite")


def test_the_gating_key_outranks_the_tokenizer(check):
    sigmoid, softmax = llama_cpp("glm-lite"), llama_cpp("deepseek2-softmax")
    sigmoid.pre, sigmoid.keys["expert_gating_func"] = "gpt-2", 2
    softmax.pre, softmax.keys["expert_gating_func"] = "glm4", 1
    check(sigmoid, "glm-lite")
    check(softmax, "deepseek2-softmax")


@pytest.mark.parametrize("stated_heads", [1, 4])
def test_starcoder_with_its_key_and_value_tiled(tmp_path, check, stated_heads):
    file = llama_cpp("starcoder")
    file.keys["attention.head_count_kv"] = stated_heads
    for name in [name for name in file.tensors if "attn_qkv" in name]:
        queries, key, value = np.split(file.tensors[name], [64, 80])
        file.tensors[name] = np.concatenate([queries, *[key] * 4, *[value] * 4])
    check(file, "starcoder")
    one_head = summarise(case_folder(tmp_path / "folder", "starcoder")).cache_bytes(96)
    assert summarise(tmp_path / "blob").cache_bytes(96) == one_head


def test_starcoder_with_many_keys_in_blocks(check):
    file = llama_cpp("starcoder-many-keys")
    file.keys["attention.head_count_kv"] = 4
    for name, values in file.tensors.items():
        if "attn_qkv" in name:
            file.tensors[name] = values.reshape(4, 3, -1).swapaxes(0, 1).reshape(values.shape)
    check(file, "starcoder-many-keys")


def test_starcoder_with_a_copy_of_its_embedding_as_output(check):
    file = llama_cpp("starcoder")
    file.tensors["output.weight"] = file.tensors["token_embd.weight"]
    check(file, "starcoder")


def test_mistral_gguf_that_states_its_window(check):
    file = llama_cpp("mistral-window")
    file.keys["attention.sliding_window"] = 11
    check(file, "mistral-window")


def test_llama_from_ollama_whose_rotary_width_is_misstated(check):
    file = llama_cpp("mistral-wide-heads")
    file.keys["rope.dimension_count"] = 16
    check(file, "mistral-wide-heads")


def test_linear_scaling_under_its_old_key(check):
    file = llama_cpp("llama-linear")
    del file.keys["rope.scaling.type"]
    file.keys["rope.scale_linear"] = file.keys.pop("rope.scaling.factor")
    check(file, "llama-linear")


def test_phi3_from_ollama_with_empty_factor_lists(check):
    file = llama_cpp("phi3-window")
    file.tensors |= {f"rope_factors_{regime}.weight": np.zeros(0) for regime in ("short", "long")}
    check(file, "phi3-window")


def test_qwen3moe_from_ollama_without_its_experts_width(check):
    file = llama_cpp("qwen3moe")
    del file.keys["expert_feed_forward_length"]
    check(file, "qwen3moe")


@pytest.mark.parametrize(("context", "window"), [(4096, 2047), (131072, None)])
def test_phi3_gguf_from_before_the_window_key(tmp_path, context, window):
    file = llama_cpp("phi3-window")
    file.keys["context_length"] = context
    del file.keys["attention.sliding_window"]
    assert summarise(file.write(tmp_path / "old.gguf")).settings.get("sliding_window") == window


@pytest.mark.parametrize(
    "stray",
    [{"sliding_window": 11}, {"sliding_window": 11, "model_type": "mistral", "layer_types": ["full_attention"] * 2}],
)
def test_a_window_that_no_layer_uses(tmp_path, stray):
    assert_gives_expected(mlx_run.load(case_folder(tmp_path, "llama", **stray), "float32"), "llama")
