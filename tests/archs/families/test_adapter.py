"""The adapter against stock mlx-lm, on folders that mlx-lm's own classes wrote."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm import utils
from support.tiny import write_tokenizer

import mlx_run

IDS = list(range(7, 40))
SIZES = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "rms_norm_eps": 1e-5}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 256, "rope_theta": 1e4}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}}
EXPERTS = {"model_type": "olmoe", "num_experts": 4, "num_experts_per_tok": 2}
ROUTER_BIAS = {"model_type": "deepseek_v3", "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
ROUTER_BIAS |= {"moe_intermediate_size": 32, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8}
ROUTER_BIAS |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8}


def write(folder, settings):
    """In bfloat16, but for a router's bias, whose experts differ by less than that type can hold."""
    config, random = SIZES | settings, np.random.default_rng(0)
    model_class, arguments = utils._get_classes(config)
    arrays = {}
    for name, array in tree_flatten(model_class(arguments.from_dict(config)).parameters()):
        values = mx.array(random.standard_normal(array.shape) * array.shape[-1] ** -0.5 + (array.ndim == 1))
        arrays[name] = values / 50 + 20 if "correction_bias" in name else values.astype(mx.bfloat16)
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return arrays


def parameters(model):
    return dict(tree_flatten(model._engine.network.model.parameters()))


def test_a_parameter_that_the_model_keeps_wide_is_not_rounded(tmp_path):
    stored = write(tmp_path, ROUTER_BIAS)
    held = parameters(mlx_run.load(tmp_path, "bfloat16"))
    biases = [name for name in stored if "correction_bias" in name]
    assert biases
    assert all(mx.array_equal(held[name], stored[name]) for name in biases)


def test_float32_is_reached_before_the_model_s_own_arithmetic_on_its_weights(tmp_path, monkeypatch):
    def add_one(model, weights):
        return {name: array + 1 for name, array in weights.items()}

    stored = write(tmp_path, EXPERTS)
    monkeypatch.setattr("mlx_lm.models.olmoe.Model.sanitize", add_one)
    held = parameters(mlx_run.load(tmp_path, "float32"))
    assert all(mx.array_equal(held[name], array.astype(mx.float32) + 1) for name, array in stored.items())


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_unquantised_experts_run_in_sixteen_bits(tmp_path, dtype):
    write(tmp_path, EXPERTS)
    got, want = (np.array(mlx_run.load(tmp_path, each).logits(IDS)) for each in (dtype, "float32"))
    assert np.median(np.abs(got - want).max(-1)) < 0.1 * want.std()


def test_a_scaled_rope_runs_on_another_thread(tmp_path):
    write(tmp_path, EXPERTS | YARN)
    model = mlx_run.load(tmp_path, "float32")
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(lambda: np.array(model.logits(IDS))).result()
    np.testing.assert_array_equal(got, model.logits(IDS))


def test_a_model_that_fails_only_when_evaluated_is_refused_at_the_load(tmp_path, monkeypatch):
    write(tmp_path, EXPERTS)
    monkeypatch.setattr("mlx_run.archs.load.mlx_lm_adapter._widen_dense_experts", lambda model: None)
    with mx.stream(mx.cpu), pytest.raises(mlx_run.Error, match="Neither mlx-run nor mlx-lm can load"):
        mlx_run.load(tmp_path, "bfloat16")


WATCH_A_THREAD_END = """
import sys, threading, mlx.core as mx, mlx_run

class Witness:
    def __del__(self):
        print("freed" if is_tidying else "freed too late")

def tidy(clear=mx.clear_streams):
    global is_tidying
    is_tidying = True
    clear()
    is_tidying = False

def run():
    mlx_run.load(sys.argv[1], "float32").logits([7, 8])
    compiled(mx.ones(1))

is_tidying, mx.clear_streams = False, tidy
compiled = mx.compile(lambda x: (x, Witness()))
thread = threading.Thread(target=run)
thread.start()
thread.join()
"""


@pytest.mark.skipif(not (mx.metal.is_available() or shutil.which("g++")), reason="MLX compiles for a CPU with g++")
def test_a_thread_s_recordings_are_freed_before_it_is_joined(tmp_path):
    """Freeing them later aborts a process that is exiting, but only now and then."""
    write(tmp_path, EXPERTS)
    ran = subprocess.run([sys.executable, "-c", WATCH_A_THREAD_END, tmp_path], capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "freed\n"), ran.stderr
