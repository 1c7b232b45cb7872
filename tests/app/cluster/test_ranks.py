import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import rank_workload as workload
from support.ranks import free_ports, outcome, ranks
from support.tiny import write_tiny

from mlx_run.app.cluster.joining import divide

CLI = [sys.executable, "-m", "mlx_run"]
ASK = ["Hello", "--temp", "0", "-n", "12"]


# A family for each kind of state, and for each thing that a rank must pass on.
@pytest.mark.parametrize(
    "count, family",
    [(2, family) for family in ("llama", "phi3", "phi3small", "granitemoe", "glm", "qwen35moe", "gemma4", "gptoss")]
    + [(3, family) for family in ("starcoder", "phimoe", "qwen35", "gemma3", "lfm2")],
)
def test_ranks_give_the_tokens_that_one_process_gives(tmp_path, monkeypatch, family, count):
    if count == 3:
        monkeypatch.setenv("MLX_RUN_KERNELS", "mlx")
    format = "gguf" if count == 2 and family != "phi3small" else "safetensors"
    path = write_tiny(tmp_path / "model", family, format, num_hidden_layers=4)
    expected = workload.replies(path)
    with ranks(tmp_path, [[sys.executable, workload.__file__, path]] * count) as processes:
        (code, printed, errors), *others = map(outcome, processes)
    assert (code, errors) == (0, "")
    assert json.loads(printed) == expected
    assert others == [(0, "", "")] * (count - 1)


@pytest.mark.parametrize("count", ["1", "2"])
def test_the_launcher_prints_the_reply_once(tmp_path, count):
    command = [*CLI, "-m", write_tiny(tmp_path), *ASK]
    launcher = shutil.which("mlx.launch", path=Path(sys.executable).parent)
    hosts = ["--backend", "ring", "--hosts", "127.0.0.1", "-n", count, "--starting-port", str(free_ports(2)[0])]
    alone, launched = (
        subprocess.run(each, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, check=True).stdout
        for each in (command, [launcher, *hosts, "--", *command])
    )
    assert launched == alone != b""


def test_ranks_with_different_weights_are_refused(tmp_path):
    commands = [[*CLI, "-m", write_tiny(tmp_path / str(seed), seed=seed), *ASK] for seed in (0, 1)]
    with ranks(tmp_path, commands) as processes:
        for code, printed, errors in map(outcome, processes):
            assert (code, printed, errors.count("\n")) == (1, "", 1)
            assert "Rank 1 differs" in errors


def assert_lost(process):
    code, _, errors = outcome(process, timeout=20)
    assert code == 1
    assert "another rank has ended" in [line for line in errors.splitlines() if not line.startswith("[ring]")][-1]
    assert "Traceback" not in errors


def test_a_rank_that_cannot_load_ends_the_others(tmp_path):
    commands = [[*CLI, "-m", path, *ASK] for path in (write_tiny(tmp_path), tmp_path / "absent.gguf")]
    with ranks(tmp_path, commands) as processes:
        assert_lost(processes[0])


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_server_answers_and_ends_when_a_rank_dies(tmp_path, victim):
    port, path = free_ports(1)[0], write_tiny(tmp_path / "model", num_hidden_layers=3)
    with ranks(tmp_path, [[*CLI, "serve", "-m", path, "--port", str(port)]] * 3) as processes:
        with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60, trust_env=False) as client:
            request = {"prompt": "Hello", "max_tokens": 5, "logit_bias": {"2": -100, "0": -100}}
            answer = client.post(f"http://127.0.0.1:{port}/v1/completions", json=request).json()
        assert answer["usage"]["completion_tokens"] == 5
        processes.pop(victim).send_signal(signal.SIGKILL)
        for process in processes:
            assert_lost(process)


@given(st.integers(4, 60), st.integers(0, 300), st.lists(st.integers(1, 100), min_size=2, max_size=4))
def test_every_layer_has_one_rank_and_every_rank_a_layer(count, rest, rooms):
    shares = divide([100] * count, rest, rooms, range(1, count))
    assert [layer for share in shares for layer in share] == list(range(count))
    assert len(shares) == len(rooms)
    assert all(shares)


def test_layers_follow_memory():
    assert divide([100] * 31, 100, [16, 48], range(1, 31)) == [range(7), range(7, 31)]
    assert divide([100] * 31, 100, [48, 16], range(1, 9)) == [range(8), range(8, 31)]
