"""Every family and variant against logits from transformers, from both formats."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference.cases import OURS, OVERFLOWING, resaved_config, token_ids, weights_of
from reference.checks import assert_decodes_as_a_fresh_pass, assert_gives_expected, logits_of
from reference.files import IN_FOLDERS, IN_GGUF, case_folder, llama_cpp, write_folder
from support.tiny import FAMILY_NAMES, write_tiny

import mlx_run
from mlx_run.archs.layers.latent import LatentAttention
from mlx_run.archs.load.registry import FAMILIES

ONE_OF_EACH = ["llama-3", "granitemoe", "phi4-mini", "phimoe", "phi3small", "starcoder", "glm", "qwen2", "qwen3moe"]
ONE_OF_EACH += ["qwen35moe", "gemma4", "gemma4-moe", "gptoss", "lfm2"]


@pytest.mark.parametrize("name", IN_FOLDERS)
def test_safetensors(tmp_path, kernels, name):
    model = mlx_run.load(case_folder(tmp_path, name), "float32")
    assert_gives_expected(model, name)
    assert_decodes_as_a_fresh_pass(model, token_ids(30))


@pytest.mark.parametrize(("name", "path"), [*((name, "") for name in IN_GGUF), ("qwen35", "mlx")])
def test_gguf_from_llama_cpp(tmp_path, monkeypatch, name, path):
    """Only Qwen3.5's reordered heads make another graph than a folder does."""
    monkeypatch.setenv("MLX_RUN_KERNELS", path)
    assert_gives_expected(mlx_run.load(llama_cpp(name).write(tmp_path / "model.gguf"), "float32"), name)


@pytest.mark.parametrize("name", [name for name in IN_FOLDERS if "rope_parameters" in resaved_config(name)])
def test_config_as_transformers_5_writes_it(tmp_path, name):
    folder = write_folder(tmp_path, resaved_config(name), weights_of(name))
    assert_gives_expected(mlx_run.load(folder, "float32"), name)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_sixteen_bits(tmp_path, kernels, name, dtype):
    assert_gives_expected(mlx_run.load(case_folder(tmp_path, name), dtype), name, dtype)


@pytest.mark.parametrize("name", OVERFLOWING)
def test_activations_past_float16_in_the_default_dtype(tmp_path, kernels, name):
    assert_gives_expected(mlx_run.load(case_folder(tmp_path, name)), name, "bfloat16")


@pytest.mark.parametrize("name", OVERFLOWING)
def test_those_activations_do_overflow_float16_and_that_is_reported(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    with pytest.raises(mlx_run.Error, match="finite"):
        mlx_run.load(case_folder(tmp_path, name), "float16").generate(token_ids(48), max_tokens=2)


def test_phi3small_masks_exactly_its_dummy_tokens(tmp_path, kernels):
    logits = logits_of(case_folder(tmp_path, "phi3small-dummies"), length=3)
    dummies = sorted(set(range(100256, 100352)) - {100257, 100261, 100262, 100263, 100266})
    assert (logits[:, dummies] == -np.inf).all()
    assert np.isfinite(np.delete(logits, dummies, axis=1)).all()


def test_a_long_glm_prompt_goes_through_the_expanded_form(tmp_path, monkeypatch):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    calls, expanded = [], LatentAttention._expanded
    monkeypatch.setattr(LatentAttention, "_expanded", lambda *arguments: calls.append(1) or expanded(*arguments))
    assert_gives_expected(mlx_run.load(case_folder(tmp_path, "glm"), "float32"), "glm")
    assert calls


def test_every_family_has_a_case():
    covered = {case.config["model_type"] for case in OURS.values()}
    assert all(covered & {*family.model_types} for family in FAMILIES)


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_a_model_runs_on_a_thread_that_did_not_load_it(tmp_path, monkeypatch, family):
    """An array that loading leaves unevaluated belongs to the loading thread."""
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    with ThreadPoolExecutor(1) as loader:
        model = loader.submit(mlx_run.load, write_tiny(tmp_path, family), "float32").result()
    assert np.isfinite(np.array(model.logits([7, 8]))).all()


@pytest.mark.parametrize("name", ["gemma3-overflow", "gemma4-overflow"])
def test_gemma_stays_in_bfloat16_on_the_chips_that_prefer_float16(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    monkeypatch.setattr("mlx_run.archs.ops.devices.emulates_bfloat16", lambda: True)
    assert_gives_expected(mlx_run.load(case_folder(tmp_path, name)), name, "bfloat16")
