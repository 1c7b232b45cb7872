import json
import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir

from mlx_run import Error
from mlx_run.app.library.download import pull
from mlx_run.app.library.hub_cache import cache_root
from mlx_run.app.library.reference import HubReference
from mlx_run.app.library.resolve import resolve

WEIGHTS = random.Random(0).randbytes(300_000)
SHARDS = ["model-a.safetensors", "model-b.safetensors"]
NEEDED = {
    "config.json": b"{ }",
    "generation_config.json": b"{  }",
    "tokenizer_config.json": b"{   }",
    "cl100k_base.tiktoken": b"IQ== 0",
    "chat_template.jinja": b"{{ x }}",
    "model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}).encode(),
    SHARDS[0]: b"first",
    SHARDS[1]: b"second",
}
UNNEEDED = ["modeling_x.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "README.md", "x.gguf"]
SPLIT = {f"m-Q8_0-0000{part}-of-00003.gguf": bytes([part]) * 10 for part in (1, 2, 3)}


@pytest.fixture(autouse=True)
def repositories(hub):
    hub.repos["Owner/gguf"] = {"m-Q4_K_M.gguf": WEIGHTS, "m-Q2_K.gguf": b"two", "README.md": b"hello", **SPLIT}
    hub.repos["Owner/checkpoint"] = NEEDED | dict.fromkeys(UNNEEDED, b"no")


def refusal(ref):
    with pytest.raises(Error) as caught:
        resolve(ref)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_only_needed_files_are_fetched(hub):
    folder = resolve("Owner/checkpoint").path
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == NEEDED
    assert hub.sent.keys() == NEEDED.keys()


def test_a_tokenizer_needs_no_weights_and_is_not_taken_for_the_model(hub):
    resolve("Owner/checkpoint", weights=False)
    assert not [name for name in hub.sent if "safetensors" in name]
    assert resolve("Owner/checkpoint", weights=False, download=False)
    assert (resolve("Owner/checkpoint").path / SHARDS[1]).read_bytes() == b"second"


def test_q4_k_m_is_picked_with_progress_and_then_needs_no_network(hub):
    reports = []
    model = resolve("owner/GGUF", progress=lambda *report: reports.append(report))
    assert (model.name, model.path.read_bytes()) == ("Owner/gguf:Q4_K_M", WEIGHTS)
    assert hub.sent == {"m-Q4_K_M.gguf": len(WEIGHTS)}
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == (("Downloading", 0, 300_000), ("Downloading", 300_000, 300_000))
    hub.requests.clear()
    for ref in ("owner/gguf", "Owner/gguf:q4_k_m", "https://huggingface.co/Owner/gguf/blob/main/m-Q4_K_M.gguf"):
        assert resolve(ref) == model
    assert not hub.requests


def test_a_cached_model_does_not_import_huggingface_hub():
    resolve("Owner/gguf")
    code = "import sys; from mlx_run.app.library.resolve import resolve; resolve('Owner/gguf'); print(*sys.modules)"
    assert "huggingface_hub" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize("setting", ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "UNUSED"])
def test_the_cache_is_where_huggingface_hub_has_it(monkeypatch, setting):
    monkeypatch.delenv("HF_HOME")
    monkeypatch.setenv(setting, "~/moved")
    code = "from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE, end='')"
    assert str(cache_root()) == subprocess.check_output([sys.executable, "-c", code], text=True)


def test_huggingface_hub_reads_what_we_fetched():
    path = resolve("Owner/gguf").path
    found = hf_hub_download("Owner/gguf", "m-Q4_K_M.gguf", cache_dir=cache_root(), local_files_only=True)
    assert path.samefile(found)
    scan = scan_cache_dir(cache_root())
    assert (scan.size_on_disk, scan.warnings) == (len(WEIGHTS), [])


def test_we_finish_what_huggingface_hub_fetched_in_part(hub):
    for name in NEEDED.keys() - {"chat_template.jinja"}:
        hf_hub_download("Owner/checkpoint", name, cache_dir=cache_root(), endpoint=os.environ["HF_ENDPOINT"])
    trees = cache_root() / "models--Owner--checkpoint/trees"
    trees.mkdir()
    files = {name: {"size": 1, "blob_id": "0"} for name in NEEDED}
    (trees / f"{hub.commit('Owner/checkpoint')}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    hub.sent.clear()
    resolve("Owner/checkpoint")
    assert list(hub.sent) == ["chat_template.jinja"]


def test_naming_one_part_fetches_all():
    path = resolve("Owner/gguf/m-Q8_0-00002-of-00003.gguf").path
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == SPLIT


@pytest.mark.parametrize(("ref", "files"), [("Owner/checkpoint", NEEDED), ("Owner/gguf:Q8_0", SPLIT)])
def test_a_download_cut_at_any_file_is_never_taken_for_whole(hub, ref, files):
    total = sum(map(len, files.values()))
    while sum(hub.sent.values()) + 9 < total:
        hub.allowance = 9
        assert "will resume" in refusal(ref)
        with pytest.raises(Error, match="mlx-run pull"):
            resolve(ref, download=False)
    hub.allowance = None
    resolve(ref)
    assert hub.sent == {name: len(content) for name, content in files.items()}


def test_ctrl_c_keeps_what_has_arrived(hub):
    def interrupt(stage, done, total):
        if done >= 100_000:
            raise KeyboardInterrupt

    hub.cut_every = 100_000
    with pytest.raises(KeyboardInterrupt):
        resolve("Owner/gguf", progress=interrupt)
    assert resolve("Owner/gguf").path.read_bytes() == WEIGHTS
    assert hub.sent == {"m-Q4_K_M.gguf": len(WEIGHTS)}


def test_a_server_that_ignores_ranges_starts_the_file_again(hub):
    hub.allowance = 1000
    refusal("Owner/gguf")
    hub.allowance, hub.ignores_ranges = None, True
    assert resolve("Owner/gguf").path.read_bytes() == WEIGHTS


def test_a_huge_file_comes_in_several_requests(hub, monkeypatch):
    monkeypatch.setattr("mlx_run.app.library.transfer._REQUEST_BYTES", 120_000)
    assert resolve("Owner/gguf").path.read_bytes() == WEIGHTS
    assert sum(method == "GET" and path.startswith("/cdn") for method, path in hub.requests) == 3


@pytest.mark.parametrize("where", ["^/api/", "^/Owner/", "^/cdn/"])
@pytest.mark.parametrize("failures", [[None, None], [429, 503], [500, None]])
def test_a_passing_failure_is_tried_again(hub, where, failures):
    hub.hiccups = {where: list(failures)}
    assert resolve("Owner/gguf").path.read_bytes() == WEIGHTS
    assert hub.hiccups == {where: []}


def test_a_refusal_that_will_not_pass_is_asked_for_once(hub):
    refusal("Owner/absent")
    assert len(hub.requests) == 1


def test_further_chat_templates_come_too(hub):
    hub.repos["o/r"] = NEEDED | {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    assert (resolve("o/r").path / "additional_chat_templates/tool_use.jinja").read_bytes() == b"{{ tools }}"


def test_a_companion_is_never_the_model(hub):
    hub.repos["o/r"] = {"mtp-m-Q4_K_M.gguf": b"head", "mmproj-m-Q4_K_M.gguf": b"eyes", "m-MTP-Q8_0.gguf": b"model"}
    assert resolve("o/r").path.read_bytes() == b"model"


def test_a_damaged_download_is_discarded(hub):
    hub.corrupts = True
    assert "damaged" in refusal("Owner/gguf")
    hub.corrupts = False
    assert resolve("Owner/gguf").path.read_bytes() == WEIGHTS


def test_downloads_at_once_fetch_the_file_once(hub):
    with ThreadPoolExecutor(3) as pool:
        models = list(pool.map(resolve, ["Owner/gguf"] * 3))
    assert [model.path.read_bytes() for model in models] == [WEIGHTS] * 3
    assert hub.sent == {"m-Q4_K_M.gguf": len(WEIGHTS)}


def test_pull_updates_and_a_failed_update_leaves_the_old_version(hub):
    resolve("Owner/gguf")
    resolve("Owner/gguf:Q2_K")
    hub.repos["Owner/gguf"]["m-Q4_K_M.gguf"] = b"a newer version"
    hub.allowance = 3
    with pytest.raises(Error):
        pull(HubReference("Owner/gguf"))
    assert resolve("Owner/gguf").path.read_bytes() == WEIGHTS
    hub.allowance = None
    pull(HubReference("Owner/gguf"))
    assert resolve("Owner/gguf").path.read_bytes() == b"a newer version"
    assert resolve("Owner/gguf:Q2_K", download=False).path.read_bytes() == b"two"


def test_another_branch_is_not_taken_for_main():
    address = "https://huggingface.co/Owner/gguf/blob/v1/m-Q2_K.gguf"
    assert resolve(address) == resolve(address, download=False)
    with pytest.raises(Error, match="not on this machine"):
        resolve("Owner/gguf:Q2_K", download=False)


def test_a_full_disk_is_found_before_anything_is_fetched(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    assert "MB free: make room" in refusal("Owner/gguf")
    assert not hub.sent


def test_a_cache_that_cannot_be_written(machine):
    (machine / "hf").write_text("a file")
    assert "Cannot write to" in refusal("Owner/gguf")


@pytest.mark.parametrize(
    ("status", "headers", "where", "expected"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "/resolve/", "is gated: accept its terms"),
        (429, {"Retry-After": "42"}, "/api/", "rate limit is reached: try again in 42 seconds"),
        (429, {"RateLimit": '"api";r=0;t=55'}, "/resolve/", "try again in 55 seconds"),
        (429, {}, "/cdn/", "try again in a few minutes"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "/api/", "refused access"),
        (403, {"X-Error-Message": "Access to this resource is disabled."}, "/api/", "has been disabled"),
        (503, {}, "/api/", "HTTP 503"),
        (200, {}, "/api/", "answer cannot be read"),
        (200, {}, "/resolve/", "did not come from a Hugging Face hub"),
    ],
)
def test_each_refusal_has_its_own_line(hub, status, headers, where, expected):
    hub.refusal = status, headers, where
    assert expected in refusal("Owner/gguf")


@pytest.mark.parametrize(
    ("ref", "files", "expected"),
    [
        ("Owner/absent", [], "is not a repository on the hub"),
        ("hf.co/o/r/tree/gone", ["a.gguf"], "no branch, tag or commit 'gone'"),
        ("o/r", ["m-Q5_0.gguf", "m-Q8_0.gguf"], "several models: ask for o/r:Q5_0, or end with :Q8_0."),
        ("o/r:Q3_K_S", ["m-Q5_0.gguf"], "The hub has no o/r:Q3_K_S: ask for o/r:Q5_0."),
        ("o/r", ["config.json", "tokenizer.json", "pytorch_model.bin"], "only PyTorch pickles"),
        ("o/r", ["config.json", "model.safetensors"], "has no tokenizer"),
        ("o/r", ["m-00001-of-00002.gguf"], "is missing from the hub"),
        ("o/r", ["README.md", "../../outside.gguf"], "holds no language model"),
    ],
)
def test_a_repository_without_the_model(hub, ref, files, expected):
    hub.repos["o/r"] = dict.fromkeys(files, b"x")
    assert expected in refusal(ref)
    assert not hub.sent


def test_offline(hub, monkeypatch):
    hub.stop()
    assert "Cannot reach the hub" in refusal("Owner/gguf")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "unset HF_HUB_OFFLINE" in refusal("Owner/gguf")
