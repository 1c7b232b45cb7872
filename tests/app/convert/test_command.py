"""`mlx-run convert` never overwrites, and leaves a whole folder or none."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from reference.files import case_folder, llama_cpp

import mlx_run
from mlx_run.app.cli import run
from mlx_run.app.convert import staging
from mlx_run.app.convert.conversion import convert


@pytest.fixture
def source(tmp_path):
    return llama_cpp("phi3-window").write(tmp_path / "in.gguf")


@pytest.fixture
def refusal(capsys):
    def call(*arguments):
        assert run(["convert", *map(str, arguments)]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return call


def in_child(setup, source, out):
    code = f"import sys; from mlx_run.app.cli import run\n{setup}\nsys.exit(run(sys.argv[1:]))"
    # Under a limit on the size of files, Python would leave its bytecode cut short for every later run.
    return subprocess.run([sys.executable, "-B", "-c", code, "convert", source, out], capture_output=True, text=True)


def test_prints_the_folder_and_warns_of_mlx_lm(tmp_path, source, capsys):
    out = tmp_path / "new" / "é folder"
    assert run(["convert", str(source), str(out), "-q", "8", "--dtype", "bfloat16"]) == 0
    printed, notices = capsys.readouterr()
    assert printed == f"{out}\n"
    assert "mlx-lm runs this model wrongly" in notices
    config = json.loads((out / "config.json").read_text())
    assert (config["quantization"]["bits"], config["dtype"], config["mlx_run_format"]) == (8, "bfloat16", 1)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("make", ["mkdir", "touch", "symlink_to"])
def test_never_overwrites(tmp_path, source, refusal, make):
    out = tmp_path / "out"
    getattr(out, make)(*["nowhere"] * (make == "symlink_to"))
    before = out.lstat()
    assert "already exists" in refusal(source, out)
    assert out.lstat() == before


def test_a_folder_that_appears_meanwhile_is_kept(tmp_path, source):
    out = tmp_path / "out"
    with pytest.raises(mlx_run.Error, match="already exists"):
        convert(source, out, progress=lambda *_: out.mkdir(exist_ok=True))
    assert set(tmp_path.rglob("*")) == {source, out}


def test_two_runs_at_once_do_not_mix(tmp_path, source, refusal):
    out, lines = tmp_path / "out", []
    convert(source, out, progress=lambda *_: lines or lines.append(refusal(source, out)))
    assert "Another convert" in lines[0]
    assert mlx_run.load(out).generate("a", max_tokens=1, ignore_eos=True).tokens


def test_bad_input_leaves_nothing(tmp_path, source, refusal):
    foreign = case_folder(tmp_path / "foreign", "mamba")
    assert "mlx_lm.convert" in refusal(foreign, tmp_path / "out")
    assert "7 bits" in refusal(source, tmp_path / "out", "-q", "7")
    assert "Cannot write" in refusal(source, source / "out")
    assert "OUT is empty" in refusal(source, "")
    assert set(tmp_path.iterdir()) == {source, foreign}


def test_too_little_room_is_refused_at_the_start(tmp_path, source, refusal, monkeypatch):
    monkeypatch.setattr(staging.shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "free" in refusal(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_write_that_fails_halfway_leaves_nothing(tmp_path, source):
    result = in_child(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (99999, 99999))", source, tmp_path / "o"
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "Cannot write" in result.stderr
    assert list(tmp_path.iterdir()) == [source]


def test_a_kill_leaves_no_model_and_the_next_run_clears_up(tmp_path, source):
    out = tmp_path / "out"
    setup = "import os; from mlx_run.app.text.tokenizer import Tokenizer\n"
    setup += "Tokenizer.save = lambda *_: os.kill(os.getpid(), 9)"
    assert in_child(setup, source, out).returncode == -signal.SIGKILL
    [leftover] = set(tmp_path.iterdir()) - {source}
    assert leftover.name.startswith(".")
    with pytest.raises(mlx_run.Error, match=r"config\.json"):
        mlx_run.load(leftover)
    convert(source, out)
    assert set(tmp_path.iterdir()) == {source, out}
