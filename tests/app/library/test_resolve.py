import json
from pathlib import Path

import pytest
from support.hub import add_to_ollama, write
from support.tiny import write_tiny

import mlx_run
from mlx_run import Error
from mlx_run.app.library.catalog import STARTER, catalog_model
from mlx_run.app.library.installed import installed
from mlx_run.app.library.resolve import resolve
from mlx_run.app.library.stores import find_stored, stored_models
from mlx_run.app.system.settings import set_default_model


def test_paths(machine):
    file = write(machine / "mes modèles/Café.GGUF")
    for ref in (file, str(file), "~/mes modèles/Café.GGUF", "mes modèles/Café.GGUF", Path("~/mes modèles/Café.GGUF")):
        assert (resolve(ref).name, resolve(ref).path) == ("Café.GGUF", file)
    assert resolve("mes modèles/").path == file.parent


def test_any_name_may_say_its_source(machine):
    file = write(machine / ".lmstudio/models/pub/repo/m-Q4_K_M.gguf")
    assert resolve("lmstudio:pub/repo:q4_k_m").path == file


def test_a_checkpoints_short_name_has_no_quantisations(machine):
    with pytest.raises(Error, match="starter is not a GGUF model"):
        resolve("starter:Q4_K_M")


@pytest.mark.parametrize(
    "ref", ["x.gguf", "models/x.GGUF", "here/sub/x.gguf", "./a/b", "/a/b", "~/a", "~nobody-at-all/a", Path("a/b")]
)
def test_a_mistyped_path_is_not_sent_to_the_hub(hub, machine, ref):
    (machine / "here/sub").mkdir(parents=True)
    with pytest.raises(Error, match="There is no file or folder"):
        resolve(ref)
    assert not hub.requests


@pytest.mark.parametrize(
    ("ref", "expected"),
    [
        ("phi-3", "Did you mean phi3?"),
        ("glm", "Did you mean glm-4.7-flash?"),
        ("qwen3:8b", "does not fetch from Ollama"),
        ("", "No model is called ''"),
        ("x" * 5000, "No model is called"),
        ("a\0b", "No model is called"),
        ("https://models.example/x.gguf", "not a model's address"),
    ],
    ids=range(7),
)
def test_unknown_names(hub, ref, expected):
    with pytest.raises(Error) as caught:
        resolve(ref)
    assert expected in str(caught.value)
    assert not hub.requests


def test_no_name_means_the_default_else_the_starter(hub, machine):
    hub.repos[STARTER.ref] = dict.fromkeys(["config.json", "tokenizer.json", "model.safetensors"], b"{}")
    assert resolve(None).name == STARTER.ref
    file = write(machine / "mine.gguf")
    set_default_model(str(file))
    assert resolve(None).path == file
    file.unlink()
    with pytest.raises(Error, match="your default model"):
        resolve(None)
    (machine / "starter").mkdir()
    set_default_model("starter")
    assert resolve(None).name == STARTER.ref


@pytest.fixture
def other_programs(machine, hub):
    studio = machine / ".lmstudio/models"
    hub.repos["pub/twice"] = {"t-Q8_0.gguf": b"hub"}
    write(studio / "pub/repo/mmproj-F16.gguf")
    write(studio / "pub/repo/._m-Q4_K_M.gguf")
    write(studio / "pub/repo/downloading_m-Q8_0.gguf.part")
    write(studio / ".DS_Store")
    write(machine / ".lmstudio/settings.json", json.dumps({"downloadsFolder": str(machine / "disk")}).encode())
    write(machine / ".ollama/models/manifests/registry.ollama.ai/library/broken/latest", b"{")
    for name in ("config.json", "tokenizer.json"):
        write(studio / "mlx-community/M-4bit" / name)
    return {
        "pub/twice:Q8_0": resolve("pub/twice").path,
        "lmstudio:pub/twice:Q8_0": write(studio / "pub/twice/t-Q8_0.gguf"),
        "pub/repo:Q4_K_M": write(studio / "pub/repo/m-Q4_K_M.gguf"),
        "My Models/mine/é.gguf": write(studio / "My Models/mine/é.gguf"),
        "mlx-community/M-4bit": write(studio / "mlx-community/M-4bit/model.safetensors").parent,
        "far/away:Q6_K": write(machine / "disk/far/away/a.Q6_K.gguf"),
        "old/home:F16": write(machine / ".cache/lm-studio/models/old/home/a-f16.gguf"),
        "llama3.2:3b": add_to_ollama(machine, "library/llama3.2/3b", b"one"),
        "phi3:latest": add_to_ollama(machine, "library/phi3/latest", b"two"),
        "someone/tuned:latest": add_to_ollama(machine, "someone/tuned/latest", b"three"),
        "hf.co/o/r:Q4_0": add_to_ollama(machine, "o/r/Q4_0", b"four", host="hf.co"),
    }


def test_every_model_runs_in_place_by_the_name_shown(other_programs, machine, hub):
    def contents():
        return {path: path.stat().st_ctime_ns for path in machine.rglob("*")}

    before = contents()
    hub.requests.clear()
    assert {model.name: model.path for model in stored_models()} == other_programs
    for name, path in other_programs.items():
        assert resolve(name).path == resolve(name.upper()).path == path
    for short, name in {
        "pub/repo": "pub/repo:Q4_K_M",
        "someone/tuned": "someone/tuned:latest",
        "o/r:q4_0": "hf.co/o/r:Q4_0",
    }.items():
        assert resolve(short).name == name
    assert not hub.requests
    assert contents() == before


def test_a_short_name_means_one_model_whatever_ollama_has(other_programs, machine):
    with pytest.raises(Error, match="Ollama's model is phi3:latest"):
        resolve("phi3", download=False)
    ollamas = add_to_ollama(machine, "library/phi3/q4_0", b"five")
    assert find_stored("phi3:q4_0") is None
    assert resolve("ollama:phi3:q4_0").path == ollamas
    assert "ollama:phi3:q4_0" in [model.name for model in stored_models()]
    file = write(machine / ".lmstudio/models" / catalog_model("phi3").ref)
    assert resolve("Phi3").path == file


def test_a_short_name_takes_another_quantisation(hub):
    repo, _, file = catalog_model("phi3.5-moe").ref.rpartition("/")
    hub.repos[repo] = {file: b"four", file.replace("Q4_K_M", "Q3_K_S"): b"three"}
    assert resolve("phi3.5-moe:q3_k_s").path.read_bytes() == b"three"
    assert resolve("phi3.5-moe").path.read_bytes() == b"four"


def test_stores_that_were_moved(machine, monkeypatch):
    write(machine / ".lmstudio-home-pointer", f"{machine / 'studio'}\n".encode())
    write(machine / "studio/models/a/b/c-Q8_0.gguf")
    add_to_ollama(machine / "other", "library/x/y", b"x")
    monkeypatch.setenv("OLLAMA_MODELS", str(machine / "other/.ollama/models"))
    assert [model.name for model in stored_models()] == ["a/b:Q8_0", "x:y"]


def test_a_name_is_never_a_path(machine):
    file = write(machine / "a/b/c.gguf")
    assert [find_stored(name) for name in (str(file), "a/b/c.gguf", "a/b", "~/a/b/c.gguf")] == [None] * 4


def test_a_stale_index_gives_way_to_the_shards_own_names(machine):
    folder = write_tiny(machine / ".lmstudio/models/o/r")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors")
    write(folder / "model.safetensors.index.json", b'{"weight_map": {"a": "model-00001-of-00005.safetensors"}}')
    assert "missing" in installed()[0].problem
    with pytest.raises(mlx_run.Error, match="model-00002-of-00002"):
        mlx_run.load(folder)
    write(folder / "model-00002-of-00002.safetensors", b"\2\0\0\0\0\0\0\0{}")
    assert installed()[0].problem is None
    assert len(mlx_run.load("o/r").generate("a", max_tokens=1, ignore_eos=True).tokens) == 1
