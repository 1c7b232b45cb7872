"""Commands give the same whether they load a model or a server holds it, and leave nothing behind unasked."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.hub import add_to_ollama
from support.scripted import Script
from support.server import client_for, running_server, wait_until
from support.tiny import write_tiny

from mlx_run.app.api import loading
from mlx_run.app.cli.options import Loading
from mlx_run.app.cli.sharing import Sharing
from mlx_run.app.library.resolve import resolve
from mlx_run.app.remote import sockets
from mlx_run.app.remote.model import RemoteModel, RemoteStream
from mlx_run.app.server.work.pool import ModelPool, Target
from mlx_run.app.server.work.settings import KEEPER, ServerSettings
from mlx_run.errors import Error, NumericalError
from mlx_run.progress import silent

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = '{"type": "array", "items": {"const": 1}, "minItems": 500000}'


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=1_000_000)


@pytest.fixture
def loads(monkeypatch):
    """The models that commands have loaded for themselves."""
    loaded, load = [], loading.load
    monkeypatch.setattr(loading, "load", lambda ref, **keywords: (loaded.append(ref), load(ref, **keywords))[1])
    return loaded


@pytest.fixture
def server(tiny, hub):
    with running_server(tiny, sampling={"max_tokens": 1}, api_key="sesame") as running:
        yield running


@pytest.fixture(params=["alone", "served"])
def either_way(request, hub):
    return request.getfixturevalue("server") if request.param == "served" else None


def command(*arguments, **keywords):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], **pipes, **keywords)


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (0, ["Hello", "-s", "Be brief ď🙂", "-n", 12, "--seed", 1]),
        (0, ["--raw", "Hello", "-n", 12, "--temp", 0, "--stop", "e"]),
        (0, ["infill", "--prefix", "a", "--suffix", "b", "-n", 9, "--seed", 2]),
        (0, ["Well?", "--schema", '{"enum": ["yes", "no"]}', "--seed", 3]),
        (0, ["--raw", "Hello", "-c", 12, "--temp", 0]),
        (1, ["word " * 20, "-c", 12]),
        (1, ["Well?", "--schema", '{"type": "dog"}']),
    ],
)
def test_output_errors_and_exit_codes_are_the_same(cli, tiny, server, loads, code, line):
    served = cli(*line, "-m", tiny)
    assert (served.code, loads) == (code, [])
    assert served.out or served.err
    assert served == cli(*line, "-m", tiny, "--local")
    assert len(loads) == 1


def test_reasoning_and_a_failure_in_mid_reply_are_the_same(cli, tiny, server, monkeypatch, tmp_path):
    script = Script(monkeypatch, tmp_path)
    script.say("<think>Hm</think>Yes")
    assert {(each.out, each.err) for each in (cli("-m", tiny, "a"), cli("-m", tiny, "a", "--local"))} == {
        ("Yes", "Hm\n")
    }
    for more in ([], ["--local"]):
        script.failure = NumericalError(f"{tiny} is damaged.")
        assert vars(cli("-m", tiny, "a", *more)) == {"code": 1, "out": "", "err": f"mlx-run: {tiny} is damaged.\n"}


def test_ctrl_c_ends_quietly_and_stops_the_work(tiny, either_way):
    def as_in_a_shell():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with command("-m", "mlx_run", "-m", tiny, "--schema", ENDLESS, "hi", preexec_fn=as_in_a_shell) as process:
        assert process.stdout.read(1) == b"["
        assert either_way is None or either_way.worker.requests == 1
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1], process.returncode) == (b"", 130)
    wait_until(lambda: either_way is None or not either_way.worker.wanted())


def test_a_chats_stopped_reply_is_kept_as_far_as_it_got(tiny, either_way):
    model, pieces = Sharing().open(Loading(str(tiny))), []
    assert isinstance(model, RemoteModel) == bool(either_way)
    assert (model.name, model.context_length, model.defaults.max_tokens) == ("tiny", 1_000_000, None)
    with model.stream_chat(HELLO, ignore_eos=True) as stream:
        for piece in stream:
            pieces.append(piece)
            stream.cancel()
    reply = stream.reply
    assert (reply.finish_reason, reply.text) == ("cancelled", "".join(map(str, pieces)))
    assert reply.stats.reply_tokens == len(reply.tokens) > 0


def test_a_served_command_imports_nothing_heavy(cli, tiny, server):
    cli("default", tiny)
    with command("-X", "importtime", "-m", "mlx_run", "hi", "-n", 1) as process:
        imported = {line.split("|")[-1].strip() for line in process.communicate()[1].decode().splitlines()}
    assert process.returncode == 0
    assert "mlx_run.app.remote.model" in imported
    assert not imported & {
        "mlx",
        "numpy",
        "asyncio",
        "pydantic",
        "typer",
        "rich",
        "tokenizers",
        "huggingface_hub",
        "psutil",
    }


def test_a_chat_goes_on_when_its_server_has_gone(tiny, hub, loads):
    with running_server(tiny):
        model = Sharing().open(Loading(str(tiny)))
        stream = model.stream_chat(HELLO, ignore_eos=True)
    with stream, pytest.raises(Error, match="stopping"):
        list(stream)
    assert len(model.stream_chat(HELLO, max_tokens=3, ignore_eos=True).finish().tokens) == 3
    assert len(loads) == 1


@pytest.mark.parametrize(
    ("served", "asked"),
    [({}, ["--dtype", "float16"]), ({}, ["-q", 8]), ({"context": 64}, []), ({"context": 64}, ["-c", 99])],
)
def test_other_options_load_their_own_copy(cli, tiny, loads, served, asked):
    with running_server(tiny, **served):
        assert cli("-m", tiny, "hi", "-n", 1, *asked).code == 0
    assert len(loads) == 1


def test_a_server_loads_installed_models_but_no_loose_one(cli, tiny, machine, loads):
    folder = write_tiny(machine / ".lmstudio/models/lab/one")
    with running_server() as server:
        assert [cli("-m", name, "hi", "-n", 1).code for name in ("lab/one", folder, tiny)] == [0, 0, 0]
        assert (server.worker.pool.loaded(), len(loads)) == (["lab/one"], 1)
        write_tiny(folder, seed=1)
        line = ["-m", "lab/one", "hi", "-n", 9, "--temp", 0]
        assert cli(*line) == cli(*line, "--local")


def test_a_socket_that_is_not_private_or_not_answered_is_passed_over(cli, refused, tiny, server, loads, monkeypatch):
    monkeypatch.setattr(sockets, "PATIENCE_SECONDS", 0.05)
    sockets.folder().chmod(0o755)
    assert (cli("-m", tiny, "hi", "-n", 1).code, len(loads)) == (0, 1)
    assert "Other users can enter it" in refused("-m", tiny, "hi", "--keep", 1)
    sockets.folder().chmod(0o700)
    server.worker.stop()
    (silent, _), (dead, _) = sockets.listen(), sockets.listen()
    dead.close()
    with silent:
        assert (cli("-m", tiny, "hi", "-n", 1).code, len(loads)) == (0, 2)


def test_a_home_with_a_long_path_works(cli, tiny, loads, home, monkeypatch):
    monkeypatch.setenv("MLX_RUN_HOME", str(long := home / ("long" * 40)))
    long.mkdir()
    (long / "kernels").symlink_to(home / "kernels")
    with running_server(tiny):
        assert (cli("-m", tiny, "hi", "-n", 1).code, loads) == (0, [])
    assert not list(sockets.folder().iterdir())


def test_ps_shows_and_stop_unloads(cli, refused, tiny, server):
    header, row = cli("ps").out.splitlines()
    assert header.split()[:2] == ["NAME", "MEMORY"]
    assert row.startswith("tiny") and f"serve (process {os.getpid()})" in row and row.endswith("in 10 min")
    assert "not loaded" in refused("stop", "other")
    with Sharing().open(Loading(str(tiny))).stream_chat(HELLO, ignore_eos=True):
        assert "when its replies end" in cli("stop", tiny).err
    wait_until(lambda: not server.worker.pool.loaded())
    assert cli("-m", tiny, "hi", "-n", 1, "--keep", 30).code == 0
    assert cli("ps").out.endswith("in 30 min\n")
    assert (cli("stop").err, cli("ps", "--json").out) == ("Unloaded tiny.\n", "[]\n")


def test_a_refusal_for_memory_names_what_is_loaded(refused, tiny, server, monkeypatch):
    monkeypatch.setattr("mlx_run.app.system.memory.headroom", lambda: 0)
    assert "`mlx-run stop` would unload tiny" in refused("-m", tiny, "hi", "--local")


def test_a_kept_model_is_shared_and_its_process_ends_by_itself(cli, refused, tiny, loads):
    assert "--keep" in refused("-m", tiny, "hi", "--keep", "nan")
    assert "--local" in refused("-m", tiny, "hi", "--keep", 1, "--local")
    line = ["-m", tiny, "hi", "-n", 9, "--seed", 1]
    expected = cli(*line)
    assert not sockets.folder().exists()

    def in_a_pipe(_):
        with command("-m", "mlx_run", *line) as process:
            return process.communicate()[0].decode()  # It would wait for ever if the keeper held the pipe.

    cli("default", "--keep", 5)
    try:
        with ThreadPoolExecutor() as shells:
            assert set(shells.map(in_a_pipe, range(2))) == {expected.out}
        [kept] = json.loads(cli("ps", "--json").out)
        assert 200 < kept["seconds_left"] <= 300
        assert (cli(*line, "--keep", 0.001), len(loads)) == (expected, 1)
        wait_until(lambda: not psutil.pid_exists(kept["pid"]) or psutil.Process(kept["pid"]).status() == "zombie")
        assert not list(sockets.folder().iterdir())
    finally:
        cli("stop")


def test_ctrl_c_in_a_chat_does_not_wait_for_a_suspended_server(hub, monkeypatch):
    listener, path = sockets.listen()
    link = sockets.Link(path)
    monkeypatch.setattr(sockets, "PATIENCE_SECONDS", 0.05)
    with listener, listener.accept()[0] as server, ThreadPoolExecutor() as chat:
        server.sendall(b"{}\n" + sockets.encoded({"piece": {"text": "So", "reasoning": "Hm", "tokens": [7]}}))
        with RemoteStream(link, {}, silent) as stream:
            rest = chat.submit(list, stream)
            stream.cancel()
            try:
                assert [piece.text for piece in rest.result(20)] == ["So"]
            finally:
                server.close()
    assert (stream.reply.finish_reason, stream.reply.text, stream.reply.reasoning) == ("cancelled", "So", "Hm")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("weights"), format="gguf").read_bytes()


def test_ollamas_layers_count_when_served_even_after_they_change(cli, machine, weights, loads):
    params = {"num_predict": 9, "seed": 4, "num_ctx": 90, "presence_penalty": 2}
    for name in ("one", "two"):
        add_to_ollama(machine, f"library/{name}/latest", weights, system=name, params=params)
    cli("alias", "mine", "two")
    with running_server() as server, client_for(server) as client:
        served = [cli("-m", name, "hi") for name in ("one", "two", "mine")]
        assert (loads, server.worker.pool.loaded()) == ([], ["one:latest", "two:latest"])
        assert served == [cli("-m", name, "hi", "--local") for name in ("one", "two", "mine")]
        assert served[0] != served[1] == served[2]
        assert served[0].err.endswith("cut after 9 tokens: -n raises the model's own limit.\n")
        assert "raise -n" in cli("-m", "one", "hi", "--schema", ENDLESS).err

        def over_http():
            return client.post("/v1/chat/completions", json={"model": "two", "messages": HELLO}).json()["usage"]

        assert over_http()["completion_tokens"] == 9
        for name in ("one", "two"):  # as `ollama create` does, leaving the weights alone
            manifest = machine / ".ollama/models/manifests/registry.ollama.ai/library" / name / "latest"
            add_to_ollama(machine, "library/new/latest", b"other", params=params | {"num_predict": 2})
            new = json.loads((manifest.parent.parent / "new/latest").read_text())
            new["layers"][0] = json.loads(manifest.read_text())["layers"][0]
            manifest.write_text(json.dumps(new))
        assert cli("-m", "one", "hi") == cli("-m", "one", "hi", "--local") != served[0]
        assert over_http()["completion_tokens"] == 2


def test_an_alias_is_served_with_its_draft_model_and_as_it_now_stands(cli, tiny, loads, tmp_path):
    small = write_tiny(tmp_path / "small", seed=1)
    cli("alias", "work", tiny, "--draft-model", small)
    line = ["Hello", "-n", 9, "--temp", 0]
    with running_server() as server, client_for(server) as client:
        served = cli("-m", "work", *line)
        assert (cli("-m", tiny, *line), loads) == (served, [])
        assert served == cli("-m", "work", *line, "--local")
        [held] = server.worker.pool._models.values()
        assert held.model.weight_bytes > loading.load(tiny).weight_bytes

        def over_http():
            body = {"model": "work", "messages": HELLO, "max_tokens": 9, "temperature": 0}
            return client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

        assert over_http() == served.out
        cli("alias", "work", small)
        assert over_http() == cli("-m", small, *line, "--local").out != served.out


def test_an_aliass_draft_model_that_is_gone_is_named_and_not_fetched(cli, refused, tiny, machine):
    folder = write_tiny(machine / ".lmstudio/models/lab/small")
    cli("alias", "work", tiny, "--draft-model", "lab/small")
    shutil.rmtree(folder)
    with running_server():
        assert refused("-m", "work", "hi") == refused("-m", "work", "hi", "--local")
    assert "draft model, small, is gone: `mlx-run alias work MODEL`" in refused("-m", "work", "hi")


def test_a_draft_model_keeps_its_name_without_local(refused, cli, tiny, monkeypatch):
    monkeypatch.setattr(loading, "_spell_alike", lambda *_: False)
    cli("alias", "small", tiny)
    assert "small cannot draft for tiny" in refused("-m", tiny, "--draft-model", "small", "hi")


def test_a_context_past_ollamas_default_is_not_offered_by_the_model_that_has_that(machine, weights):
    add_to_ollama(machine, "library/one/latest", weights, params={"num_ctx": 40})
    pool, wanted = ModelPool(ServerSettings(role=KEEPER)), Target(**vars(resolve("one")))
    for context, expected in ((None, 40), (30, 40), (64, 64)):
        target = pool.offer(wanted, Loading(context=context).keywords(), keep=True)
        assert pool.acquire(target, set(), silent).context_length == expected
    pool.close()
