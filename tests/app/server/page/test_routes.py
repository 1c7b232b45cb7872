"""What the routes refuse. These need no browser."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from support.chats import fill_the_disk, save, shown
from support.server import client_for, running_server, wait_until
from support.tiny import write_tiny

from mlx_run.app.chat.database import HistoryError
from mlx_run.app.chat.store import History
from mlx_run.app.library.aliases import Alias, set_alias
from mlx_run.app.library.catalog import catalog_model
from mlx_run.app.server.page import conversations, open_chats
from mlx_run.app.server.page.routes import STATIC, page_routes
from mlx_run.app.server.web.secret import page_secret

MODEL = "tests/puppet"


def watch(client, conversation=1):
    return [json.loads(line) for line in client.get(f"/conversations/{conversation}/reply").text.splitlines()]


def test_all_but_the_files_need_the_secret(server):
    files = {"/", *(f"/app/static/{file.name}" for file in STATIC.iterdir())}
    with client_for(server) as stranger:
        for route in page_routes(server.worker):
            for method in route.methods:
                response = stranger.request(method, route.path.replace("{id}", "1"))
                assert response.status_code == (200 if route.path in files else 401), route.path
        policy = stranger.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert set(re.findall(r" ([^ ;]+)(?:;|$)", policy)) == {"'none'", "'self'"}


def test_bad_requests_get_a_line_and_save_nothing(client):
    ask = {"model": MODEL, "text": "Hello"}
    refusals = [
        (400, "POST", "/replies", ask | {"text": " \n"}),
        (400, "POST", "/replies", ask | {"options": {"temperature": -1}}),
        (400, "POST", "/replies", {"text": "Hello"}),
        (404, "POST", "/replies", ask | {"conversation": 10**30}),
        (400, "POST", "/replies", ask | {"edit": 5}),
        (400, "POST", "/replies", ask | {"model": "/etc"}),
        (404, "POST", "/conversations/7/undelete", None),
        (400, "GET", "/conversations/x", None),
        (400, "PUT", "/state", {"temperature": -1}),
        (404, "PATCH", "/conversations/7", {"title": "x"}),
        (404, "DELETE", "/conversations/7", None),
        (400, "GET", "/conversations?offset=-1", None),
        (400, "POST", "/download", {"name": "owner/repo"}),
    ]
    for status, method, path, body in refusals:
        response = client.request(method, path, json=body)
        assert response.status_code == status, (path, body)
        assert response.json()["error"]["message"]
    assert History().listings() == []


@pytest.mark.parametrize("name", [".lmstudio/models/tests/puppet", "owner/repo"])
def test_a_model_is_never_a_path_or_a_download(client, machine, monkeypatch, name):
    monkeypatch.chdir(machine)
    client.post("/replies", json={"model": name, "text": "Hello"})
    watch(client)
    error = client.get("/conversations/1").json()["failure"]
    assert (error["about"], "on this computer" in error["message"]) == ("model", True)


def test_one_reply_at_a_time_and_deleting_stops_it(client, puppet):
    client.post("/replies", json={"model": MODEL, "text": "Hello"})
    stream = puppet.asked().say("Hi")
    assert client.post("/replies", json={"model": MODEL, "conversation": 1, "text": "Again"}).status_code == 409
    assert client.delete("/conversations/1").status_code == 200
    assert stream.reply.finish_reason == "cancelled"
    assert History().listings() == []


def test_options_set_in_the_terminal_are_kept(client, puppet):
    save("Hello", options={"think": False, "top_k": 3, "temperature": 1.0})
    client.post("/replies", json={"model": MODEL, "conversation": 1, "retry": 1, "options": {"temperature": 0}})
    assert puppet.asked().options == {"think": False, "top_k": 3, "temperature": 0}


def test_an_unforeseen_fault_is_reported_without_its_details(client, puppet):
    puppet.refusal = RuntimeError("/private/path")
    client.post("/replies", json={"model": MODEL, "text": "Hello"})
    assert watch(client)[-1]["end"]
    assert "standard error" in client.get("/conversations/1").json()["failure"]["message"]


def test_the_copy_that_undoes_a_deletion_is_dropped(client, monkeypatch):
    monkeypatch.setattr(conversations, "UNDO_SECONDS", 0)
    save("Hello")
    client.delete("/conversations/1")
    assert "too late" in client.post("/conversations/1/undelete").json()["error"]["message"]


def test_an_undo_that_the_disk_refuses_can_be_repeated_later(client, monkeypatch):
    def refuse(*_):
        raise HistoryError("The disk is full.")

    def call_later(loop, seconds, *action, **context):
        timer = start_timer(loop, 3600 if seconds == conversations.UNDO_SECONDS else seconds, *action, **context)
        timers.extend([timer] * (seconds == conversations.UNDO_SECONDS))
        return timer

    timers, start_timer = [], asyncio.BaseEventLoop.call_later
    monkeypatch.setattr(asyncio.BaseEventLoop, "call_later", call_later)
    save("Hello")
    client.delete("/conversations/1")
    with monkeypatch.context() as patch:
        patch.setattr(History, "put_back", refuse)
        assert "is full" in client.post("/conversations/1/undelete").json()["error"]["message"]
    assert [timer.cancelled() for timer in timers] == [True]
    client.post("/conversations/1/undelete")
    assert shown() == ["Hello"]


def test_a_conversation_keeps_the_model_that_an_alias_named(client, puppet, machine):
    set_alias("mine", Alias(MODEL))
    view = client.post("/replies", json={"model": "mine", "text": "Hello"}).json()
    set_alias("mine", Alias(str(write_tiny(machine / "other"))))
    assert (view["model"], client.get("/conversations/1").json()["model"]) == ("mine", MODEL)


def test_the_address_of_an_unsaved_conversation_means_no_other_to_a_later_server(client):
    save("Hello")
    assert [client.get(f"/conversations/{each}").status_code for each in (1, -1)] == [200, 404]


def test_the_picker_lists_each_model_that_chats_once(puppet, machine):
    folder = machine / ".lmstudio/models/tests"
    (folder / "link").symlink_to(folder / "puppet")
    base = write_tiny(folder / "base")
    for file in base.glob("*"):
        if file.suffix == ".jinja":
            file.unlink()
        elif file.name == "tokenizer_config.json":
            file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": None}))
    (machine / Path(catalog_model("qwen3").ref).name).symlink_to(folder / "puppet")
    with running_server(machine / "Qwen3-4B-Q4_K_M.gguf") as server, client_for(server) as client:
        library = client.get("/app/models", headers={"Authorization": f"Bearer {page_secret()}"}).json()
    assert [model["name"] for model in library["installed"]] == ["Qwen3-4B-Q4_K_M.gguf"]
    assert {"starcoder", "qwen3", "starter"} & {model["name"] for model in library["suggested"]} == {"starter"}


def test_a_reply_that_the_disk_refused_is_saved_later_with_no_page_open(client, puppet, monkeypatch):
    monkeypatch.setattr(open_chats, "SAVE_AGAIN_SECONDS", 0.01)
    with monkeypatch.context() as patch:
        fill_the_disk(patch)
        view = client.post("/replies", json={"model": MODEL, "text": "Hello"}).json()
        puppet.asked().say("Hi").end()
        watch(client, view["id"])
    wait_until(History().listings)
    assert (view["unsaved"], shown()) == ("The disk is full.", ["Hello", "Hi"])
