"""What a converted folder computes, in mlx-run and in stock mlx-lm."""

import json

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from huggingface_hub.errors import StrictDataclassError
from mlx.utils import tree_flatten
from reference.cases import KEPT, expected_logits, token_ids
from reference.checks import assert_gives_expected, errors, logits_of
from reference.files import IN_FOLDERS, IN_GGUF, case_folder, in_type, llama_cpp
from reference.published import write_k_quant
from safetensors import safe_open
from support import tiny

import mlx_run
from mlx_run.app.convert import parameters, shards
from mlx_run.app.convert.conversion import convert

WIDE = tiny.COMMON | {"model_type": "llama", "hidden_size": 256, "intermediate_size": 256}
WRONG_IN_MLX_LM = ("mistral-window", "starcoder-many-keys", "starcoder-squared-relu", "gptoss")
SOURCES = [("folder", name) for name in IN_FOLDERS if name != "gemma3-27b"] + [("gguf", name) for name in IN_GGUF]


def mlx_lm_logits(folder):
    model, _ = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([token_ids(48)]))[0])


def assert_mlx_lm_loads(folder):
    """Without running it: mlx-lm's Phi-3-small writes past the end of a small vocabulary's logits."""
    model, _ = mlx_lm.load(str(folder))
    assert dict(tree_flatten(model.parameters())).keys() == arrays_in(folder).keys()


def arrays_in(folder):
    return {name: array for file in folder.glob("*.safetensors") for name, array in mx.load(str(file)).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("source", "name"), SOURCES)
def test_every_variant_gives_the_reference_logits(tmp_path, source, name):
    path = case_folder(tmp_path / "in", name) if source == "folder" else llama_cpp(name).write(tmp_path / "in.gguf")
    out = tmp_path / "out"
    # In 16 bits, mlx-lm would round Qwen's norms as it adds 1, and the others would be saved as bfloat16.
    notices = convert(
        path, out, dtype="float32" if name.startswith(("qwen35", "qwen3next", "gemma", "gptoss")) else None
    ).notices
    assert_gives_expected(mlx_run.load(out, "float32"), name)

    if name in ("deepseek2-softmax", "qwen3-biased", "mistral-each-window") or name.startswith("phi3small-"):
        assert [notice.partition(":")[0] for notice in notices] == ["mlx-lm cannot load this model"]
        with pytest.raises((ValueError, ZeroDivisionError, StrictDataclassError)):
            mlx_lm.load(str(out))
    elif name.startswith("phi") or name in WRONG_IN_MLX_LM:
        assert [notice.partition(",")[0] for notice in notices] == ["mlx-lm runs this model wrongly"]
        assert_mlx_lm_loads(out)
    else:
        assert not notices
        # Wide enough for its GELU, always erf, and its GLM, whose latent norms have another epsilon.
        assert errors(mlx_lm_logits(out)[KEPT], expected_logits(name, 48)).max() < 3e-3


@pytest.mark.parametrize("name", ["phi3-longrope", "phi4-mini", "phimoe-two-magnitudes"])
def test_mlx_lm_gets_the_long_regime_of_the_phi_models(tmp_path, name):
    """The one regime that it has."""
    source = llama_cpp(name).write(tmp_path / "in.gguf") if name in IN_GGUF else case_folder(tmp_path / "in", name)
    convert(source, tmp_path / "out")
    assert errors(mlx_lm_logits(tmp_path / "out"), logits_of(source)).max() < 1e-3


@pytest.mark.parametrize("name", ["llama-3", "granitemoe", "starcoder", "glm", "qwen2", "qwen3", "qwen3moe"])
def test_a_quantised_gguf_of_mixed_types(tmp_path, name):
    def quantise(tensor, values):
        return in_type(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")[sum(tensor.encode()) % 5])(tensor, values)

    source, out = llama_cpp(name).write(tmp_path / "in.gguf", quantise), tmp_path / "out"
    assert not convert(source, out).notices
    wanted = logits_of(source)
    assert np.median(errors(logits_of(out), wanted)) < 0.01
    assert np.median(errors(mlx_lm_logits(out), wanted)) < 0.01


def test_k_quants_become_their_wider_forms(tmp_path):
    source, out = write_k_quant(tmp_path / "in.gguf", WIDE, "Q4_K_M"), tmp_path / "out"
    assert not convert(source, out, dtype="float32").notices
    assert errors(logits_of(out), logits_of(source)).max() < 0.1  # Q6_K is rounded to 8 bits
    assert errors(mlx_lm_logits(out), logits_of(out)).max() < 1e-3
    quantisation = config_of(out)["quantization"]
    assert (quantisation["bits"], quantisation["group_size"], quantisation["lm_head"]["bits"]) == (4, 32, 8)


def test_q3_k_is_widened_and_that_is_said(tmp_path):
    source, out = write_k_quant(tmp_path / "in.gguf", WIDE, "Q3_K_S"), tmp_path / "out"
    [notice] = convert(source, out).notices
    assert "Q3_K" in notice
    assert "6-bit group 64" in notice
    stored = next(each for each in gguf.GGUFReader(source).tensors if each.name == "blk.1.ffn_up.weight")
    wanted, arrays = gguf.dequantize(stored.data, stored.tensor_type).reshape(-1, 64), arrays_in(out)
    parts = (arrays[f"model.layers.1.mlp.up_proj.{part}"] for part in ("weight", "scales", "biases"))
    for got, want in zip(parts, mx.quantize(mx.array(wanted), 64, 6), strict=True):
        assert mx.array_equal(got.flatten(), want.astype(got.dtype).flatten())
    assert errors(mlx_lm_logits(out), logits_of(out)).max() < 1e-3

    assert not convert(source, tmp_path / "narrower", quantize=4).notices
    assert config_of(tmp_path / "narrower")["quantization"]["bits"] == 4


@pytest.mark.parametrize("name", ["llama", "phimoe", "phi3small", "starcoder", "glm", "granitemoe"])
def test_quantising_gives_what_it_gives_at_load_and_spares_routers(tmp_path, name):
    source, out = case_folder(tmp_path / "in", name), tmp_path / "out"
    convert(source, out, quantize=4, dtype="float32")
    assert errors(logits_of(out), logits_of(source, quantize=4)).max() < 1e-4
    assert config_of(out)["quantization"]["bits"] == 4
    assert not [key for key in arrays_in(out) if key.endswith((".gate.scales", "router.layer.scales"))]
    assert_mlx_lm_loads(out)


def test_converting_a_converted_folder_changes_nothing(tmp_path):
    convert(llama_cpp("glm").write(tmp_path / "in.gguf", in_type("Q4_1")), tmp_path / "first")
    convert(tmp_path / "first", tmp_path / "second")
    for file in (tmp_path / "first").iterdir():
        assert file.read_bytes() == (tmp_path / "second" / file.name).read_bytes(), file.name


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_one_type_throughout_so_that_mlx_lm_stays_in_sixteen_bits(tmp_path, dtype):
    out, wanted = tmp_path / "out", getattr(mx, dtype or "float16")
    convert(llama_cpp("glm").write(tmp_path / "in.gguf", in_type("Q4_0")), out, dtype=dtype)
    wider = [name for name, array in arrays_in(out).items() if array.dtype not in (wanted, mx.uint32)]
    assert wider == ["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert mlx_lm.load(str(out))[0](mx.array([[7, 8]])).dtype == wanted


@pytest.mark.parametrize("name", ["qwen35moe", "gptoss"])
def test_slices_make_the_same_folder(tmp_path, monkeypatch, name):
    source = llama_cpp(name).write(tmp_path / "in.gguf", in_type("Q4_1"))
    convert(source, tmp_path / "whole")
    monkeypatch.setattr(parameters, "SLICE_WEIGHTS", 1500)
    convert(source, tmp_path / "sliced")
    assert len({(tmp_path / each / "model.safetensors").read_bytes() for each in ("whole", "sliced")}) == 1


def test_memory_holds_a_slice_and_never_a_whole_tensor(tmp_path, monkeypatch):
    source, embedding_bytes = tiny.write_tiny(tmp_path / "in", vocab_size=65536, hidden_size=64), 65536 * 64 * 2
    monkeypatch.setattr(parameters, "SLICE_WEIGHTS", 1 << 17)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    convert(source, tmp_path / "out")
    assert mx.get_peak_memory() - before < embedding_bytes / 4


def test_shards(tmp_path, monkeypatch):
    source = llama_cpp("glm").write(tmp_path / "in.gguf", in_type("Q5_1"))
    convert(source, tmp_path / "whole")
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    out = tmp_path / "split"
    size = convert(source, out).weight_bytes

    whole, split = arrays_in(tmp_path / "whole"), arrays_in(out)
    assert whole.keys() == split.keys()
    assert all(mx.array_equal(whole[name], split[name]) for name in whole)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    files = list(out.glob("model-*-of-*.safetensors"))
    assert len(files) > 5
    assert {file.stat().st_mode for file in files} == {(out / "config.json").stat().st_mode}
    assert index["weight_map"] == {key: file.name for file in files for key in safe_open(file, "np").keys()}  # noqa: SIM118
    assert index["metadata"]["total_size"] == size == sum(array.nbytes for array in split.values())
    assert np.array_equal(logits_of(out), logits_of(tmp_path / "whole"))


def test_tokenizer_template_and_generation_defaults_survive(tmp_path):
    file = llama_cpp("qwen3")
    file.keys |= {"general.sampling.temp": 0.25, "general.sampling.top_k": 7}
    folder = case_folder(tmp_path / "folder", "qwen3")
    (folder / "generation_config.json").write_text('{"temperature": 0.25, "top_k": 7, "eos_token_id": [2, 1]}')
    chat = [{"role": "user", "content": "the théâtre"}]
    for source in (file.write(tmp_path / "in.gguf"), folder):
        out = tmp_path / f"from {source.name}"
        convert(source, out)
        before, after, theirs = mlx_run.load(source), mlx_run.load(out), mlx_lm.load(str(out))[1]
        assert (after.defaults.temperature, after.defaults.top_k) == (0.25, 7)
        assert before.tokenizer.stop_ids == after.tokenizer.stop_ids == theirs.eos_token_ids
        prompt = before.tokenizer.encode_chat(chat)
        assert (
            after.tokenizer.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True) == prompt
        )
