import json

import pytest
from huggingface_hub import scan_cache_dir
from support.hub import add_to_ollama, write
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.library.hub_cache import cache_root
from mlx_run.app.library.resolve import resolve
from mlx_run.app.library.stores import stored_models


def names():
    return [model.name for model in stored_models()]


def test_an_alias_runs_from_any_folder_and_is_listed(cli, machine, monkeypatch):
    file = write_tiny(machine / "loose", format="gguf")
    direct = cli("-m", file, "--temp", 0, "-n", 5, "Hi").out
    assert cli("alias", "Mine", "loose/llama.gguf", "--draft-model", "loose").code == 0
    assert cli("alias", "again", "mine").code == 0
    monkeypatch.chdir("/")
    assert cli("-m", "again", "--temp", 0, "-n", 5, "Hi").out == direct
    assert mlx_run.load("mine").weight_bytes > mlx_run.load("again").weight_bytes  # with its draft model
    listed = json.loads(cli("models", "--json").out)
    assert [(each["name"], each["source"], each["problem"]) for each in listed] == [
        ("again", "alias", None),
        ("Mine", "alias", None),
    ]
    assert str(file) in cli("alias").out

    assert cli("rm", "MINE").code == 0
    assert (names(), resolve("again").path) == (["again"], file)
    file.unlink()
    assert "is gone" in cli("-m", "again", "Hi").err
    assert "is gone" in json.loads(cli("models", "--json").out)[0]["problem"]


def test_an_alias_keeps_ollamas_layers(cli, machine):
    add_to_ollama(machine, "library/m/7b", write_tiny(machine / "t", format="gguf").read_bytes(), system="Hm")
    cli("alias", "short", "m:7b")
    assert resolve("short") == resolve("m:7b")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["a/b", "tiny"], "cannot be a name"),
        (["Phi3", "tiny"], "already a short name"),
        (["mine"], "Say which model"),
        (["mine", "phi3"], "not on this machine"),
        (["mine", "tiny/tokenizer.json"], "tokenizer.json"),
    ],
)
def test_a_bad_alias_is_not_kept(refused, machine, arguments, cause):
    write_tiny(machine / "tiny")
    assert cause in refused("alias", *arguments)
    assert names() == []


def test_rm_takes_one_model_and_leaves_the_rest(cli, refused, hub):
    hub.repos["o/r"] = hub.repos["o/copy"] = {"m-Q4_K_M.gguf": b"four", "m-Q8_0.gguf": b"eight"}
    four, eight, copy = (resolve(name).path for name in ("o/r:Q4_K_M", "o/r:Q8_0", "o/copy:Q8_0"))
    blob = four.resolve()
    assert "add --yes" in refused("rm", "o/r:Q4_K_M")
    assert cli("rm", "o/r:Q4_K_M", "-y").code == 0
    assert (blob.exists(), eight.read_bytes(), names()) == (False, b"eight", ["o/copy:Q8_0", "o/r:Q8_0"])
    assert cli("rm", "o/r", "-y").code == 0
    assert [repo.repo_id for repo in scan_cache_dir(cache_root()).repos] == ["o/copy"]
    assert copy.read_bytes() == b"eight"


@pytest.mark.parametrize(("answer", "left"), [(b"\n", ["o/r:Q8_0"]), (b"y\n", [])])
def test_rm_asks(cli, hub, monkeypatch, answer, left):
    hub.repos["o/r"] = {"m-Q8_0.gguf": b"eight"}
    resolve("o/r")
    monkeypatch.setattr("mlx_run.app.cli.rm.has_keyboard", lambda: True)
    assert "Remove o/r:Q8_0 and free" in cli("rm", "o/r", piped=answer).err
    assert names() == left


def test_rm_leaves_other_programs_models(refused, machine):
    files = [add_to_ollama(machine, "library/m/7b", b"x"), write(machine / ".lmstudio/models/p/r/m-Q8_0.gguf")]
    assert "`ollama rm m:7b`" in refused("rm", "m:7b", "-y")
    assert "LM Studio" in refused("rm", "p/r", "-y")
    assert "path of your own" in refused("rm", files[0], "-y")
    assert all(file.exists() for file in files)
