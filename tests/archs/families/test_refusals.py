"""What we cannot run rightly is refused in one line that names it."""

import numpy as np
import pytest
from reference.cases import CASES, token_ids, weights_of
from reference.files import case_folder, llama_cpp, write_folder

import mlx_run
from mlx_run.errors import ContextOverflowError, ModelFileError, UnsupportedError


def refusal(path, kind=UnsupportedError):
    with pytest.raises(kind) as caught:
        mlx_run.load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "gptq"),
        ("llama", {"model_type": "nonesuch"}, "nonesuch"),
        ("llama", {"model_type": "nonesuch", "architectures": ["NonesuchForCausalLM"]}, "nonesuch"),
        ("llama", {"mlx_run_format": 2}, "newer mlx-run"),
        ("mistral-window", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok"),
        ("starcoder", {"activation_function": "relu"}, "activation_function"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "both directions"),
        ("glm", {"n_group": 2}, "n_group"),
        ("glm", {"rope_interleave": False}, "rope_interleave"),
    ],
)
def test_settings_in_config_json(tmp_path, name, settings, named):
    assert named in refusal(case_folder(tmp_path, name, **settings))


@pytest.mark.parametrize(
    ("name", "keys", "named"),
    [
        ("glm", {"expert_group_count": 4, "expert_group_used_count": 2}, "expert_group_count"),
        ("glm", {"expert_gating_func": 3}, "expert_gating_func"),
        ("glm", {"attention.temperature_scale": 0.1}, "temperature_scale"),
        ("granitemoe", {"rope.scaling.finetuned": False}, "finetuned"),
    ],
)
def test_settings_in_gguf(tmp_path, name, keys, named):
    file = llama_cpp(name)
    file.keys |= keys
    assert named in refusal(file.write(tmp_path / "model.gguf"))


def test_a_gguf_family_that_we_lack(tmp_path):
    file = llama_cpp("llama")
    file.architecture = "mamba"
    assert "'mamba'" in refusal(file.write(tmp_path / "model.gguf"))


def with_faults(tensors, missing, misshapen):
    kept = {name: values for name, values in tensors.items() if name not in missing}
    return kept | {misshapen: tensors[misshapen][1:], "stray.weight": np.ones(3, np.float16)}


def test_one_report_of_all_faults_in_a_folder(tmp_path):
    names = ["model.norm.weight", "model.layers.1.mlp.experts.5.up_proj.weight", "model.layers.0.mlp.up_proj.weight"]
    weights = with_faults(weights_of("glm"), names[:2], names[2])
    report = refusal(write_folder(tmp_path, CASES["glm"].config, weights), ModelFileError)
    assert all(part in report for part in (*names, "2 missing", "1 misshapen", "1 unused (stray.weight)"))


def test_one_report_of_all_faults_in_a_gguf(tmp_path):
    names, file = ["output_norm.bias", "blk.1.ffn_up_exps.weight", "blk.0.attn_k.weight"], llama_cpp("phimoe")
    file.tensors = with_faults(file.tensors, names[:2], names[2])
    report = refusal(file.write(tmp_path / "model.gguf"), ModelFileError)
    assert all(part in report for part in (*names, "2 missing", "[31, 64], not [32, 64]", "1 unused (stray.weight)"))


def test_starcoder_stops_at_its_last_position_and_refuses_more(tmp_path, kernels):
    model = mlx_run.load(case_folder(tmp_path, "starcoder"))
    reply = model.generate(token_ids(90), ignore_eos=True)
    assert (len(reply.tokens), reply.finish_reason) == (6, "length")
    for call in (model.logits, model.generate):
        with pytest.raises(ContextOverflowError, match=r"97.*96"):
            call(token_ids(97))
    with pytest.raises(mlx_run.Error, match=r"96.*128"):
        mlx_run.load(tmp_path, context=128)
