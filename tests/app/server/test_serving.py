"""Starting and stopping."""

import signal
import socket
import subprocess
import sys

import httpx
import pytest
from support.server import client_for, running_server
from support.tiny import write_tiny

from mlx_run.app.server.work import pool


def serve_command(*arguments):
    return [sys.executable, "-m", "mlx_run", "serve", *map(str, arguments)]


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0), (signal.SIGHUP, 0)])
def test_the_command_serves_and_ends_quietly(tmp_path, ending, status):
    endless = write_tiny(tmp_path / "tiny", max_position_embeddings=1_000_000)
    command = serve_command("-m", endless, "--port", 0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            api, page = (process.stdout.readline().split()[-1] for _ in range(2))
            assert page.startswith("http://127.0.0.1:") and "/#secret=" in page
            body = {"prompt": "a", "stream": True, "ignore_eos": True}
            with httpx.stream("POST", f"{api}/completions", json=body, timeout=60, trust_env=False) as response:
                lines = response.iter_lines()
                assert '"model":"tiny"' in next(lines)
                process.send_signal(ending)
                assert "stopping" in "".join(lines)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    _, logged = errors.splitlines()
    assert process.returncode == status
    assert "POST /v1/completions 503 tiny, 1 prompt tokens" in logged


def test_a_port_in_use_is_one_line(taken_port):
    result = subprocess.run(serve_command("--port", taken_port), capture_output=True, text=True, timeout=60)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert str(taken_port) in line and "--port" in line


def test_the_port_is_not_healthy_until_the_model_is_loaded(tiny, monkeypatch):
    listeners, while_loading = [], []
    create_server, load = socket.create_server, pool.load

    def remembered_server(*arguments, **options):
        listeners.append(create_server(*arguments, **options))
        return listeners[0]

    def watched_load(*arguments, **options):
        while_loading.append(httpx.get(f"http://127.0.0.1:{listeners[0].getsockname()[1]}/health", trust_env=False))
        return load(*arguments, **options)

    monkeypatch.setattr(socket, "create_server", remembered_server)
    monkeypatch.setattr(pool, "load", watched_load)
    with running_server(tiny) as server, client_for(server) as http:
        assert http.get("/health").json() == {"status": "ok"}
    [response] = while_loading
    assert (response.status_code, response.json()["error"]["type"]) == (503, "unavailable_error")


def test_a_rank_above_zero_exits_without_trying_the_port(tiny, taken_port, monkeypatch):
    monkeypatch.setenv("MLX_RANK", "1")
    monkeypatch.setattr(pool, "load", lambda *_, **__: sys.exit(0))
    with pytest.raises(SystemExit), running_server(tiny, port=taken_port):
        pass
