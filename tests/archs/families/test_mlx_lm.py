"""Checkpoints that stock mlx-lm has quantised, and the families that only it has."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import utils
from reference.cases import CASES, FOREIGN, token_ids, weights_of
from reference.checks import assert_decodes_as_a_fresh_pass, assert_gives_expected, errors, logits_of
from reference.files import case_folder, write_folder
from support.tiny import write_tokenizer

import mlx_run
from mlx_run.app.convert.conversion import convert
from mlx_run.archs.load.blueprint import find_family
from mlx_run.quant.files.checkpoint import open_checkpoint

FAMILIES = [
    "llama",
    "granitemoe",
    "phi3-window",
    "phimoe",
    "phi3small",
    "starcoder",
    "glm",
    "qwen2",
    "qwen3",
    "qwen3moe",
    *("qwen35moe", "qwen3next", "gemma3", "gemma4", "gemma4-moe", "mistral3", "mixtral", "glm4moe", "lfm2", "gptoss"),
]
# mlx-lm does not load these as transformers saves the language model alone.
SPELLED_OTHERWISE = ("qwen35moe", "qwen3next", "gemma4-moe", "glm4moe", "lfm2", "gptoss")


def mixed_bits(path, module):
    """Splits the projections that we would fuse."""
    if path.endswith("k_proj"):
        return False
    return {"group_size": 32 if "down" in path else 64, "bits": (2, 3, 4, 5, 6, 8)[sum(path.encode()) % 6]}


def quantised_by_mlx_lm(tmp_path, name, mode="affine", predicate=None):
    """The folder, and one with the same weights as MLX decodes them."""
    source = tmp_path / "source"
    if name in SPELLED_OTHERWISE:
        convert(case_folder(tmp_path / "original", name), source, dtype="float32")
    model, config = utils.load_model(source if source.exists() else case_folder(source, name))
    model.set_dtype(mx.float32)
    model, config = utils.quantize_model(model, config, None, None, mode, quant_predicate=predicate)
    folder = tmp_path / "quantised"
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    write_tokenizer(folder)

    arrays, modules = mx.load(str(folder / "model.safetensors")), dict(model.named_modules())
    for path in [key.removesuffix(".scales") for key in arrays if key.endswith(".scales")]:
        parts, module = (arrays.pop(f"{path}.{part}", None) for part in ("weight", "scales", "biases")), modules[path]
        arrays[f"{path}.weight"] = mx.dequantize(*parts, module.group_size, module.bits, module.mode, dtype=mx.float32)
    decoded = {key: np.array(array) for key, array in arrays.items()}
    return folder, write_folder(
        tmp_path / "decoded", {key: value for key, value in config.items() if "quantization" not in key}, decoded
    )


@pytest.mark.parametrize(
    ("name", "mode", "predicate"),
    [
        *((name, "affine", None) for name in FAMILIES),
        *((name, "affine", mixed_bits) for name in ("llama", "glm", "qwen3moe")),
        *((name, mode, None) for name in ("phimoe", "glm", "starcoder") for mode in ("mxfp4", "nvfp4")),
        ("phimoe", "mxfp8", None),
    ],
)
def test_quantised_checkpoints(tmp_path, kernels, name, mode, predicate):
    folder, decoded = quantised_by_mlx_lm(tmp_path, name, mode, predicate)
    assert errors(logits_of(folder), logits_of(decoded)).max() < 1e-3


def with_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change(config)))
    return folder


def test_gptoss_with_mxfp4_experts_and_eight_bits_elsewhere(tmp_path):
    def predicate(path, module):
        return "experts" in path or {"group_size": 64, "bits": 8}

    folder, decoded = quantised_by_mlx_lm(tmp_path, "gptoss", "mxfp4", predicate)
    assert errors(logits_of(folder), logits_of(decoded)).max() < 1e-3


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_forms_that_config_json_does_not_state_are_told_by_the_tensors(tmp_path, mode):
    def predicate(path, module):
        return "mlp" in path or {"group_size": 64, "bits": 8, "mode": "affine"}

    def usual_form_alone(config):
        usual = {key: value for key, value in config["quantization"].items() if not isinstance(value, dict)}
        return {"quantization": usual, "quantization_config": {"quant_method": "compressed-tensors"}}

    folder, decoded = quantised_by_mlx_lm(tmp_path, "gemma3", mode, predicate)
    assert errors(logits_of(with_config(folder, usual_form_alone)), logits_of(decoded)).max() < 1e-3


def test_awq_goes_to_mlx_lm_if_that_runs_the_family_rightly(tmp_path):
    weights, module = weights_of("granite"), "model.layers.0.mlp.up_proj"
    codes = np.random.RandomState(0).randint(0, 16, (128, 64), np.uint32)
    weights[f"{module}.weight"] = ((codes - 8.0) / 32).astype(np.float16)
    wanted = logits_of(write_folder(tmp_path / "plain", CASES["granite"].config, weights))
    del weights[f"{module}.weight"]
    nibbles = codes.T.reshape(64, -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]] << np.arange(0, 32, 4, np.uint32)
    weights[f"{module}.qweight"] = nibbles.sum(-1, np.uint32).view(np.int32)
    weights[f"{module}.scales"] = np.full((1, 128), 1 / 32, np.float16)
    awq = {"mlp_bias": False, "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 64}}
    assert errors(logits_of(write_folder(tmp_path, CASES["granite"].config | awq, weights)), wanted).max() < 1e-3
    with pytest.raises(mlx_run.Error, match="awq"):
        mlx_run.load(case_folder(tmp_path / "phi", "phi3-window", **awq))


@pytest.mark.parametrize(("name", "settings"), [("glm4moe", {"n_group": 2}), ("lfm2", {"conv_bias": True})])
def test_a_variant_that_only_mlx_lm_has(tmp_path, name, settings):
    assert find_family(open_checkpoint(case_folder(tmp_path, name, **settings))) is None


def test_fp8_in_the_container_of_compressed_tensors(tmp_path):
    folder, key = case_folder(tmp_path / "plain", "glm4moe"), "model.layers.0.mlp.up_proj.weight"
    arrays = mx.load(str(folder / "model.safetensors"))
    scales = mx.abs(arrays[key].astype(mx.float32)).max(1, keepdims=True) / 448
    codes = mx.to_fp8(arrays[key] / scales)
    weights = weights_of("glm4moe") | {key: np.array(mx.from_fp8(codes, mx.float32) * scales)}
    wanted = logits_of(write_folder(folder, CASES["glm4moe"].config, weights))
    config = {"quantization_config": {"quant_method": "compressed-tensors", "format": "float-quantized"}}
    weights |= {key: np.array(codes), f"{key}_scale": np.array(scales)}
    file = write_folder(tmp_path, CASES["glm4moe"].config | config, weights) / "model.safetensors"
    data = file.read_bytes()  # NumPy has no such type
    size = int.from_bytes(data[:8], "little")
    header = data[8 : 8 + size].replace(b'"U8"', b'"F8_E4M3"')
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[8 + size :])
    assert errors(logits_of(tmp_path), wanted).max() < 0.05


@pytest.mark.parametrize("name", FOREIGN)
def test_a_family_that_only_mlx_lm_has(tmp_path, name):
    """starcoder2 has a plain cache, olmo3 a sliding window and mamba a recurrent state."""
    model = mlx_run.load(case_folder(tmp_path, name), "float32")
    assert_gives_expected(model, name)
    assert_decodes_as_a_fresh_pass(model, token_ids(30))


@pytest.mark.parametrize("name", FOREIGN)
def test_the_adapter_reuses_prefixes_and_drafts_without_changing_replies(tmp_path, name):
    model = mlx_run.load(case_folder(tmp_path, name), "float32")

    def reply(prompt, **options):
        return model.generate(prompt, max_tokens=12, temperature=0, ignore_eos=True, **options)

    first = token_ids(20) * 3
    longer = [*first, *reply(first).tokens, 7, 8, 9]
    prompts = [longer, [*first[:45], 7, 8, 9], first, longer]
    warm = [reply(prompt) for prompt in prompts]
    assert warm[0].stats.cached_tokens >= len(first)
    for prompt, reused in zip(prompts, warm, strict=True):
        model.forget()
        assert reply(prompt, draft=False).tokens == reused.tokens


@pytest.mark.parametrize("name", FOREIGN)
def test_the_adapter_keeps_concurrent_replies_apart(tmp_path, name):
    model = mlx_run.load(case_folder(tmp_path, name), "float32")
    prompts, options = [token_ids(25), token_ids(40)[::-1]], {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    together = [stream.finish().tokens for stream in [model.stream(prompt, **options) for prompt in prompts]]
    model.forget()
    assert together == [model.generate(prompt, **options).tokens for prompt in prompts]


def test_the_adapter_quantises_as_it_loads(tmp_path):
    folder = case_folder(tmp_path, "starcoder2")
    assert 0 < np.median(errors(logits_of(folder, quantize=8), logits_of(folder))) < 0.1


@pytest.mark.parametrize("name", ["llama", "starcoder2"])
def test_a_repositorys_code_is_never_run(tmp_path, name):
    code = {"model_file": "custom.py", "auto_map": {"AutoConfig": "custom.Config", "AutoTokenizer": "custom.Tokenizer"}}
    folder, mark = case_folder(tmp_path / "model", name, **code), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({json.dumps(str(mark))}, 'w').close()")
    if name in FOREIGN:
        with pytest.raises(mlx_run.Error, match=r"custom\.py") as caught:
            mlx_run.load(folder)
        assert "trust_remote_code" not in str(caught.value)
    else:
        assert_gives_expected(mlx_run.load(folder, "float32"), name)
    assert not mark.exists()


@pytest.mark.parametrize("name", ["qwen35", "qwen3next"])
def test_a_folder_in_which_mlx_lm_has_added_one_to_the_norms(tmp_path, name):
    config = {"model_type": "qwen3_5"} if name == "qwen35" else {}
    source = case_folder(
        tmp_path / "source", name, decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True, **config
    )
    weights = {key: array.astype(mx.float32) for key, array in mx.load(str(source / "model.safetensors")).items()}
    model, _ = utils.load_model(source, lazy=True)
    saved = {key: np.array(array) for key, array in model.sanitize(weights).items()}
    assert_gives_expected(mlx_run.load(write_folder(tmp_path, CASES[name].config, saved), "float32"), name)
