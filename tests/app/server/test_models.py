"""Loading by name, and unloading."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from support.server import client_for, running_server, wait_until
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.library.summary import summarise
from mlx_run.app.server.work import pool
from mlx_run.app.system import memory
from mlx_run.app.system.settings import set_default_model
from mlx_run.errors import ModelNotFoundError

ONE, TWO, THREE = NAMES = ["lab/one", "lab/two", "lab/three"]
OPTIONS = {"max_tokens": 12, "seed": 1, "ignore_eos": True}


@pytest.fixture
def shelf(machine, monkeypatch):
    """Three installed models, on a machine that must download nothing."""
    monkeypatch.setattr("mlx_run.app.library.download.pull", lambda *_, **__: pytest.fail("a download began"))
    return {name: write_tiny(machine / ".lmstudio/models" / name, seed=seed) for seed, name in enumerate(NAMES)}


def ask(http, model, **more):
    return http.post("/v1/completions", json={"model": model, "prompt": "Once", **OPTIONS, **more})


def room_for(count, shelf, server, monkeypatch):
    size = summarise(shelf[ONE]).needed_bytes
    monkeypatch.setattr(memory, "headroom", lambda: int((count + 0.5 - len(server.worker.pool.loaded())) * size))


def test_any_installed_model_answers_to_its_name(shelf, tiny):
    with running_server(tiny, context=100) as server, client_for(server) as http:
        assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["tiny", *sorted(NAMES)]
        assert http.get(f"/v1/models/{ONE}").json()["id"] == ONE
        assert server.worker.pool.loaded() == ["tiny"]
        for name, path in [(ONE, shelf[ONE]), (TWO.upper(), shelf[TWO]), (None, tiny)]:
            answer = ask(http, name).json()
            assert answer["model"] == (name or "tiny").lower()
            assert answer["choices"][0]["text"] == mlx_run.load(path).generate("Once", **OPTIONS).text
        assert ask(http, ONE, prompt="x" * 100).json()["error"]["code"] == "context_length_exceeded"


def test_the_list_gives_context_tools_and_reasoning(shelf, tiny):
    (shelf[TWO] / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    write_tiny(shelf[ONE], max_position_embeddings=64)
    with running_server(tiny, context=100) as server, client_for(server) as http:
        listed = {model["id"]: model for model in http.get("/v1/models").json()["data"]}
        assert http.get("/v1/models/tiny").json() == listed["tiny"]
    keys = ("context_length", "supports_tools", "supports_reasoning")
    facts = [[listed[name][key] for key in keys] for name in ("tiny", ONE, TWO)]
    assert facts == [[100, True, True], [64, True, False], [100, False, False]]


def test_two_names_for_one_model_load_it_once(shelf):
    with running_server(shelf[ONE]) as server, client_for(server) as http:
        assert [ask(http, name).json()["model"] for name in ("one", ONE)] == ["one", ONE]
        assert len(server.worker.pool.loaded()) == 1


def test_a_request_can_name_neither_a_path_nor_a_download(shelf, tiny, monkeypatch):
    monkeypatch.chdir(tiny.parent)
    paths = [str(tiny), "tiny", "./tiny", "~/.lmstudio/models/lab/one", "lab/../lab/one", "lab/one/../two", "a\0b"]
    with running_server() as server, client_for(server) as http:
        for name in [*paths, "x" * 5000, "phi3", "lab/absent", "hf://lab/absent", None]:
            response = ask(http, name)
            assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found"), name
        assert server.worker.pool.loaded() == []


def test_the_main_model_answers_to_unknown_names_but_not_to_paths(shelf, tiny):
    with running_server(tiny) as server, client_for(server) as http:
        assert {ask(http, name).json()["model"] for name in ("gpt-4o", "openai/gpt-4.1", "phi3")} == {"tiny"}
        for name in (str(shelf[ONE]), "./tiny", "~/a", "lab/../one", "other.GGUF", "hf://lab/absent"):
            assert ask(http, name).status_code == 404, name
        assert http.get("/v1/models/gpt-4o").status_code == 404


def test_the_page_never_gets_the_main_model_for_one_that_is_gone(shelf, tiny):
    async def ask_as_the_page(worker):
        async with worker.generate("lab/removed", lambda model: None):
            pass

    with running_server(tiny) as server, pytest.raises(ModelNotFoundError):
        asyncio.run(ask_as_the_page(server.worker))


def test_with_no_name_the_users_default_answers(shelf):
    set_default_model(TWO)
    with running_server() as server, client_for(server) as http:
        assert ask(http, None).json()["model"] == TWO


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_model_is_named_without_its_path(shelf, machine, file):
    (shelf[ONE] / file).write_bytes(b"{damaged")
    with running_server() as server, client_for(server) as http:
        response = ask(http, ONE)
        assert response.status_code == 500
        assert file in response.text
        assert str(machine) not in response.text
        assert ask(http, TWO).status_code == 200


def test_an_idle_model_unloads_and_comes_back(tiny):
    with running_server(tiny, idle_seconds=0.05) as server, client_for(server) as http:
        for _ in range(2):
            wait_until(lambda: not server.worker.pool.loaded())
            assert ask(http, None).status_code == 200


def test_the_least_recently_used_makes_room(shelf, monkeypatch):
    with running_server() as server, client_for(server) as http:
        room_for(2, shelf, server, monkeypatch)
        for name in (ONE, TWO, ONE, THREE):
            assert ask(http, name).status_code == 200
        assert server.worker.pool.loaded() == [ONE, THREE]


def test_a_busy_model_finishes_before_it_makes_room(shelf, script, monkeypatch):
    with running_server() as server, client_for(server) as http, ThreadPoolExecutor() as clients:
        room_for(1, shelf, server, monkeypatch)
        loads = Mock(wraps=pool.load)
        monkeypatch.setattr(pool, "load", loads)
        script.gate.clear()
        first = clients.submit(ask, http, ONE, max_tokens=200)
        wait_until(lambda: script.prompts)
        second = clients.submit(ask, http, TWO)
        wait_until(lambda: server.worker.requests == 2)
        script.gate.set()
        assert [answer.result().json()["usage"]["completion_tokens"] for answer in (first, second)] == [200, 12]
        assert loads.call_count < 5
        assert server.worker.pool.loaded() == [TWO]


def test_an_idle_model_makes_room_for_a_long_prompts_cache(shelf, monkeypatch):
    with running_server() as server, client_for(server) as http:
        room_for(2, shelf, server, monkeypatch)
        ask(http, ONE)
        assert ask(http, TWO, prompt="x" * 2000).json()["usage"]["completion_tokens"] == 12
        assert server.worker.pool.loaded() == [TWO]


def test_a_model_that_cannot_fit_is_refused(shelf, monkeypatch):
    with running_server() as server, client_for(server) as http:
        room_for(0, shelf, server, monkeypatch)
        response = ask(http, ONE)
    assert response.status_code == 507
    assert "needs" in response.text


def test_under_a_launcher_there_is_one_model_for_good(shelf, tiny, monkeypatch):
    monkeypatch.setattr("mlx_run.app.server.work.pool.launched", lambda: True)
    with running_server(tiny, idle_seconds=1e-6) as server, client_for(server) as http:
        assert ask(http, None).status_code == 200
        assert ask(http, ONE).status_code == 404
        assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["tiny"]
        assert server.worker.pool.loaded() == ["tiny"]
