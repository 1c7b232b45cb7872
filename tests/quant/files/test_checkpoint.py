"""Files as they really arrive: whole, renamed, split, cut short, damaged, or something else entirely."""

import json
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import FAMILY_NAMES, finish_gguf, write_tiny

import mlx_run
from mlx_run.app.library.summary import summarise
from mlx_run.quant.files.checkpoint import open_checkpoint
from mlx_run.quant.files.matrices import Matrix


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("whole"), format="gguf")


def refusal(path):
    with pytest.raises(mlx_run.Error) as caught:
        mlx_run.load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def write(path, tensors, architecture="llama", keys=(), **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in dict(keys).items():
        writer.add_string(key, value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish_gguf(writer)
    return path


def test_the_header_is_what_the_gguf_package_reads(whole):
    ours, theirs = open_checkpoint(whole), gguf.GGUFReader(whole)
    for key, value in ours.metadata.items():
        assert (value if np.isscalar(value) else list(value)) == theirs.fields[key].contents()
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        np.testing.assert_array_equal(Matrix.of(ours.tensors[tensor.name]).floats(), tensor.data)


@pytest.mark.parametrize("name", ["sha256-0123abcd", "Modèle à moi.GGUF"])
@pytest.mark.parametrize("version", [2, 3])
def test_any_name_and_both_versions_load(whole, tmp_path, name, version):
    (tmp_path / name).write_bytes(b"GGUF" + struct.pack("<I", version) + whole.read_bytes()[8:])
    assert mlx_run.load(tmp_path / name).logits([1, 2]).tolist() == mlx_run.load(whole).logits([1, 2]).tolist()


def test_a_folder_with_one_gguf_opens_and_one_with_two_lists_them(whole, tmp_path):
    for name in ("a.gguf", "._a.gguf", "mmproj-a.gguf"):
        (tmp_path / name).write_bytes(whole.read_bytes())
    assert open_checkpoint(tmp_path).path.name == "a.gguf"
    (tmp_path / "b.gguf").touch()
    assert "a.gguf, b.gguf" in refusal(tmp_path)


def test_any_part_of_a_split_file_opens_them_all_and_a_missing_one_is_named(tmp_path):
    tensors = {f"t{i}": np.full((2, 32), i, np.float32) for i in range(3)}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    checkpoint = open_checkpoint(tmp_path / "m-00002-of-00003.gguf")
    assert checkpoint.metadata["general.architecture"] == "llama"
    assert [Matrix.of(tensor).floats()[0, 0] for tensor in checkpoint.tensors.values()] == [0, 1, 2]
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    assert "m-00003-of-00003.gguf" in refusal(tmp_path / "m-00001-of-00003.gguf")


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda data: b"", "empty"),
        (lambda data: data[:6], "cut short"),
        (lambda data: data[:2000], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (lambda data: b"\n<!DOCTYPE html><html>404", "HTML"),
        (lambda data: b"tjgg" + data[4:], "GGML"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "big-endian"),
        (lambda data: b"GGUF\1\0\0\0" + data[8:], "version 1"),
        (lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:], "tensors"),
        (lambda data: data[:16] + struct.pack("<Q", 1 << 60) + data[24:], "metadata keys"),
        (lambda data: data[:24] + struct.pack("<Q", 1 << 63) + data[32:], "cut short or damaged"),
        (lambda data: data.replace(b"block_count\4\0\0\0\2\0\0\0", b"block_count\4\0\0\0\2\0\0\x70"), "block_count"),
        (lambda data: b"plain text", "not a GGUF"),
    ],
)
def test_a_spoiled_gguf_is_diagnosed(whole, tmp_path, spoil, cause):
    (tmp_path / "m.gguf").write_bytes(spoil(whole.read_bytes()))
    assert cause in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    "architecture, keys, count, cause",
    [
        ("llama", {}, 0, "only a vocabulary"),
        ("llama", {"general.type": "adapter"}, 1, "LoRA"),
        ("clip", {}, 1, "vision projector"),
        ("mamba", {}, 1, "'mamba'"),
    ],
)
def test_a_gguf_that_is_no_model_of_ours_is_named(tmp_path, architecture, keys, count, cause):
    tensors = {"t": np.zeros((2, 32), np.float32)} if count else {}
    assert cause in refusal(write(tmp_path / "m.gguf", tensors, architecture, keys))


def pickles_only(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def missing_shard(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "no weights"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (pickles_only, "pickles"),
        (missing_shard, "model-2.safetensors"),
        (rewritten("config.json", lambda data: data[:-1]), "not valid JSON"),
        (rewritten("config.json", lambda data: b"[]"), "JSON object"),
        (rewritten("model.safetensors", lambda data: data[:-1]), "cut short"),
        (rewritten("model.safetensors", lambda data: data[:50]), "cut short"),
        (rewritten("model.safetensors", lambda data: b"version https://git-lfs.github.com"), "Git LFS"),
    ],
)
def test_a_spoiled_folder_is_diagnosed(tmp_path, spoil, cause):
    spoil(write_tiny(tmp_path))
    assert cause in refusal(tmp_path)


def test_a_config_saved_on_windows_is_read(tmp_path):
    rewritten("config.json", lambda data: b"\xef\xbb\xbf" + data.replace(b", ", b",\r\n"))(write_tiny(tmp_path))
    assert summarise(tmp_path).family == "llama"


def loads_or_is_refused(path):
    try:
        assert mlx_run.load(path).generate([7, 8], max_tokens=1).finish_reason
    except mlx_run.Error as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize("family", ["llama", "phimoe", "starcoder", "glm"])
def test_fuzzed_gguf_headers_load_or_are_refused_in_one_line(tmp_path, monkeypatch, family):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    path = write_tiny(tmp_path, family, "gguf")
    data, header_size = path.read_bytes(), min(tensor.offset for tensor in open_checkpoint(path).tensors.values())

    @settings(max_examples=100)
    @given(st.integers(0, 2**32))
    def fuzz(seed):
        random, changed = np.random.default_rng(seed), bytearray(data)
        for place in random.integers(0, random.choice([900, header_size]), random.integers(1, 3)):
            changed[place] = random.choice([0, 1, 2, 8, 9, 127, 255, random.integers(256)])
        path.write_bytes(changed)
        loads_or_is_refused(path)

    fuzz()


@pytest.mark.parametrize("family", FAMILY_NAMES)
def test_any_value_of_any_setting_loads_or_is_refused_in_one_line(tmp_path, monkeypatch, family):
    monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    file = write_tiny(tmp_path, family) / "config.json"
    config = json.loads(file.read_text())
    values = [None, 0, -1, 1, 3, 1000, 10**6, 10**400, 0.5, float("nan"), "", "x\ny", True, [], [1], {}, {"type": 1}]

    @settings(max_examples=40)
    @given(st.sampled_from([*config, "rope_scaling", "rope_parameters", "quantization"]), st.sampled_from(values))
    def fuzz(key, value):
        file.write_text(json.dumps(config | {key: value}))
        loads_or_is_refused(tmp_path)

    fuzz()
