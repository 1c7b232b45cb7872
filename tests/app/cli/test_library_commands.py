import json
import shutil
import subprocess
import sys

import pytest
from support.hub import add_to_ollama, write
from support.tiny import write_tiny

from mlx_run.app.library.catalog import CATALOG, STARTER
from mlx_run.app.library.installed import describe
from mlx_run.app.library.stores import find_stored


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("gguf"), format="gguf")


def listed(cli):
    return {model["name"]: model for model in json.loads(cli("models", "--json").out)}


def test_an_empty_machine_points_to_the_short_names(cli):
    assert "--available" in cli("models").err
    assert listed(cli) == {}


def test_models_lists_every_store_and_survives_a_broken_file(cli, machine, hub, gguf):
    hub.repos["o/r"] = {"m-F16.gguf": gguf.read_bytes()}
    assert cli("pull", "o/r").out == "o/r:F16\n"
    add_to_ollama(machine, "library/tiny/latest", gguf.read_bytes())
    write_tiny(machine / ".lmstudio/models/pub/folder")
    write(machine / ".lmstudio/models/pub/\x1b[2J/m-Q8_0.gguf", b"")
    write(machine / ".lmstudio/models/pub/half/m-Q8_0-00001-of-00002.gguf")
    cli("default", "tiny")

    models = listed(cli)
    assert {name: (each["source"], each["family"], each["fits"], each["default"]) for name, each in models.items()} == {
        "o/r:F16": ("huggingface", "llama", True, False),
        "tiny:latest": ("ollama", "llama", True, True),
        "pub/folder": ("lmstudio", "llama", True, False),
        "pub/\x1b[2J:Q8_0": ("lmstudio", "", False, False),
        "pub/half:Q8_0": ("lmstudio", "", False, False),
    }
    assert "empty" in models["pub/\x1b[2J:Q8_0"]["problem"]
    assert "missing" in models["pub/half:Q8_0"]["problem"]
    table = cli("models").out
    assert len(table.splitlines()) == 6
    assert "\x1b" not in table
    for name in ("o/r:F16", "tiny:latest", "pub/folder"):
        assert cli("-m", name, "-n", 1, "hi").code == 0


def test_a_header_is_read_again_only_when_its_file_changes(cli, machine, gguf, monkeypatch):
    file = write(machine / ".lmstudio/models/a/b/m-F16.gguf", b"GGUF")
    assert listed(cli)["a/b:F16"]["problem"]
    shutil.copy(gguf, file)
    monkeypatch.setattr("mlx_run.app.library.installed.code_stamp", lambda: 1)
    assert listed(cli)["a/b:F16"]["fits"]
    monkeypatch.delattr("mlx_run.app.library.summary.summarise")
    monkeypatch.setattr("mlx_run.app.library.installed.memory_limit", lambda: 1000)
    model = describe([find_stored("a/b")])[0]
    assert (model.family, model.fits) == ("llama", False)


def test_available_says_which_fit(cli, monkeypatch):
    monkeypatch.setattr("mlx_run.app.system.memory.memory_limit", lambda: 11 * 10**9)
    fits = {model["name"]: model["fits"] for model in json.loads(cli("models", "--available", "--json").out)}
    assert (fits["phi3"], fits["phi3.5-moe"]) == (True, False)
    assert [line.split()[0] for line in cli("models", "--available").out.splitlines()[1:]] == [m.name for m in CATALOG]


def test_pull_does_not_copy_what_another_program_has(cli, machine, hub, gguf):
    write(machine / ".lmstudio/models/a/b/m-Q4_K_M.gguf", gguf.read_bytes())
    assert "already on this machine" in cli("pull", "a/b").err
    assert not hub.requests


def test_a_default_path_holds_from_any_folder(cli, machine, gguf, monkeypatch):
    assert cli("default").out == f"{STARTER.ref}\n"
    shutil.copy(gguf, machine / "mine.gguf")
    cli("default", "mine.gguf")
    monkeypatch.chdir("/")
    assert json.loads(cli("inspect", "--json").out)["name"] == "mine.gguf"
    assert cli("default", "--reset").out == f"{STARTER.ref}\n"


def test_a_default_must_be_a_model_but_need_not_be_here(cli, refused, machine, hub):
    assert "mlx-run pull phi3" in cli("default", "phi3").err
    assert "Did you mean" in refused("default", "qwen-3")
    assert "empty" in refused("default", write(machine / "x.gguf", b""))
    assert (cli("default").out, hub.requests) == ("phi3\n", [])


def test_inspect(cli, refused, gguf):
    from gguf import GGUFReader

    tensors = GGUFReader(gguf).tensors
    short, long = (json.loads(cli("inspect", gguf, "--json", "-c", context).out) for context in (512, 1024))
    assert short["parameters"] == sum(tensor.n_elements for tensor in tensors)
    assert sum(kind["count"] for kind in short["tensor_types"]) == len(tensors)
    assert long["cache_bytes"] == 2 * short["cache_bytes"] > 0
    assert "at 512 tokens" in cli("inspect", gguf, "-c", 512).out
    assert "takes a context of 2 to" in refused("inspect", gguf, "-c", 10**6)


def test_inspect_downloads_nothing(refused, hub):
    assert "mlx-run pull phi3" in refused("inspect", "phi3")
    assert not hub.requests


def test_the_hubs_own_warnings_do_not_lengthen_an_error(hub):
    hub.refusal = 429, {"X-HF-Warning": "unauthenticated; Please sign in."}, "/api/"
    result = subprocess.run([sys.executable, "-m", "mlx_run", "pull", "a/b"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "rate limit" in result.stderr
