import json

import pytest
from support.tiny import write_tiny

from mlx_run.app.cli import run
from mlx_run.app.library.summary import summarise
from mlx_run.app.measure import bench
from mlx_run.archs.ops.devices import on_gpu
from mlx_run.progress import silent

QUICK = ["-p", "20", "-n", "4", "-r", "1"]


def test_rates_are_medians_of_the_timed_parts():
    times = iter([(9, 9), (4, 0), (0, 1), (1, 0), (0, 8), (2, 0), (0, 4)])
    speed = bench.measure(bench.Runner(lambda *work: next(times), 10), bench.Workload(), silent)
    assert speed[:3] == (512 / 2, 128 / 4, 2)


@pytest.mark.parametrize("format", ["safetensors", "gguf"])
def test_both_runners_are_measured_at_a_depth(tmp_path, capsys, format):
    path = str(write_tiny(tmp_path, format=format))
    assert run(["bench", "-m", path, *QUICK, "-d", "30", "--against", "mlx-lm", "--json"]) == 0
    out, err = capsys.readouterr()
    results = json.loads(out)["results"]
    assert ("keep -p and -n small" in err) != on_gpu()
    assert list(results) == ["mlx-run", "mlx-lm"]
    assert all(value > 0 for result in results.values() for value in result.values())


def test_the_table_uses_llama_benchs_names(tmp_path, capsys):
    assert run(["bench", "-m", str(write_tiny(tmp_path)), *QUICK, "-d", "8"]) == 0
    assert "tg4 @ d8" in capsys.readouterr().out


def test_a_depth_past_the_context_is_refused(tmp_path, capsys):
    assert run(["bench", "-m", str(write_tiny(tmp_path)), "-d", "4096"]) == 1
    assert "4609" in capsys.readouterr().err


def test_a_token_reads_neither_idle_experts_nor_the_embedding(tmp_path):
    path = write_tiny(tmp_path, "qwen3moe")
    idle, embedding = 2 * 2 * 3 * 32 * 64 * 4, 264 * 64 * 4
    expected = summarise(path, dtype="float32").weight_bytes - idle - embedding
    assert bench.bytes_per_token(path, bench.Workload(reply=1), "float32", None) == expected
