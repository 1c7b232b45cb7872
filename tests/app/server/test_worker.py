"""Concurrency, cancellation and failure."""

import gc
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
from support.server import client_for, events, running_server, wait_until
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.api.model import Model
from mlx_run.app.engine.stream import Stream
from mlx_run.app.server.web import listening
from mlx_run.app.server.work.ticket import Ticket
from mlx_run.app.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "a", "ignore_eos": True}
FLOOD = ENDLESS | {"stream": True, "logprobs": 20}


@contextmanager
def leaving_client(server, body):
    """Sends a request, reads nothing, and hangs up at the end of the block."""
    content, address = json.dumps(body).encode(), urlsplit(server.url)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(head.encode() + content)
        yield


def complete(http, **body):
    return http.post("/v1/completions", json=body).json()["choices"][0]


@pytest.fixture
def small_buffers(monkeypatch):
    """So that a short reply is more than the system holds for a client that does not read."""
    create_server, connect = socket.create_server, socket.socket.connect

    def small_server(*arguments, **options):
        listener = create_server(*arguments, **options)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    def small_connect(client, address):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connect(client, address)

    monkeypatch.setattr(socket, "create_server", small_server)
    monkeypatch.setattr(socket.socket, "connect", small_connect)


@pytest.fixture
def passes(monkeypatch):
    """One entry for each pass over the weights."""
    begun, step = [], Model.step
    monkeypatch.setattr(Model, "step", lambda model: (begun.append(model), step(model)))
    return begun


def test_the_same_prompt_twice_is_answered_twice(http, reference):
    options = {"max_tokens": 12, "temperature": 0}
    expected = reference.generate("Twice", **options).text
    assert [complete(http, prompt="Twice", **options)["text"] for _ in range(2)] == [expected] * 2 != [""] * 2


def test_clients_share_passes_and_each_gets_its_own_text(server, http, reference, script, passes):
    requests = [{"prompt": f"Client {n}", "seed": n, "max_tokens": 40, "ignore_eos": True} for n in range(16)]
    expected = [reference.generate(**request).text for request in requests]
    script.gate.clear()
    with ThreadPoolExecutor(16) as clients:
        answers = clients.map(lambda request: complete(http, **request)["text"], requests)
        wait_until(lambda: server.worker.requests == 16)
        script.gate.set()
        assert list(answers) == expected
    assert len(set(expected)) == 16
    assert 2 * 40 <= len(passes) < 3 * 40  # two batches of eight


def test_a_full_queue_is_429_until_somebody_leaves(tiny, script):
    with running_server(tiny, parallel=1, queue=1) as server, client_for(server) as http:
        script.gate.clear()
        with leaving_client(server, ENDLESS):
            wait_until(lambda: script.prompts)
            with leaving_client(server, {"prompt": "waits"}):
                wait_until(lambda: server.worker.requests == 2)
                refusal = http.post("/v1/completions", json={"prompt": "refused"})
                assert http.get("/health").status_code == 200
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        wait_until(lambda: server.worker.requests == 0)
        script.gate.set()
        complete(http, prompt="later", max_tokens=1)
    assert script.prompts == ["a", "later"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", "q" * 2000], ids=["decoding", "prefill"])
def test_work_stops_within_a_pass_of_a_disconnect(tiny, monkeypatch, stream, prompt):
    step, steps, left = Model.step, [], threading.Event()

    def step_until_the_client_leaves(model):
        step(model)
        steps.append(model)
        if len(steps) == 2:
            left.wait(60)

    monkeypatch.setattr(Model, "step", step_until_the_client_leaves)
    with running_server(tiny) as server, client_for(server) as http:
        with leaving_client(server, ENDLESS | {"prompt": prompt, "stream": stream}):
            wait_until(lambda: len(steps) == 2)
        wait_until(lambda: server.worker.requests == 0)
        left.set()
        http.post("/v1/messages/count_tokens", json={"messages": HELLO}).raise_for_status()
    assert len(steps) == 2


def test_a_chat_resumed_after_others_has_the_logits_of_a_cold_run(tmp_path, script):
    """This family's window is shorter than the prompts, so it has wrapped."""
    folder = write_tiny(tmp_path / "windowed", "phi3")
    options = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    first, second = "A window of some twenty tokens wraps", "A window of some twenty tokens, and more"
    with running_server(folder, dtype="float32") as server, client_for(server) as http:
        complete(http, prompt=first, **options)
        complete(http, prompt=second, **options)
        with leaving_client(server, ENDLESS | {"prompt": first + " round"}):
            wait_until(lambda: len(script.prompts) == 3)
        again = complete(http, prompt=first, **options)
    cold = mlx_run.load(folder, "float32").generate(first, **options)
    assert again["logprobs"]["token_logprobs"] == pytest.approx([each.logprob for each in cold.logprobs], abs=1e-4)


def test_nothing_is_kept_of_requests_that_are_over(tiny, script):
    def kept():
        gc.collect()
        return sum(type(each) in (Ticket, Stream) for each in gc.get_objects())

    before = kept()
    with running_server(tiny) as server, client_for(server) as http:
        for stream in (False, True) * 5:
            http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2, "stream": stream})
            http.post("/v1/completions", json={"prompt": "", "stream": stream})
            started = len(script.prompts)
            with leaving_client(server, ENDLESS | {"stream": stream}):
                wait_until(lambda started=started: len(script.prompts) > started)
        wait_until(lambda: kept() <= before, seconds=10)


class Panic(BaseException):
    """What a library written in Rust raises."""


@pytest.mark.parametrize("failure", [RuntimeError, Panic])
def test_after_a_failure_the_next_request_works(http, script, caplog, failure):
    script.say("Fine")
    script.failure = failure("at /private/path")
    response = http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "/private/path" not in response.text
    assert "/private/path" in caplog.text
    assert complete(http, prompt="a")["text"] == "Fine"


def test_a_pass_that_runs_out_of_memory_says_so_and_the_next_request_works(http, script):
    script.say("Fine")
    script.failure = MemoryError("at /private/path")
    response = http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, response.json()["error"]["type"]) == (507, "server_error")
    assert "Memory ran out" in response.text
    assert "/private/path" not in response.text
    assert complete(http, prompt="a")["text"] == "Fine"


def test_both_clients_raise_a_failure_in_mid_stream(gpt, claude, script):
    script.failure = RuntimeError()
    with pytest.raises(openai.APIError, match="failed"):
        list(gpt.chat.completions.create(model="tiny", messages=HELLO, stream=True))
    script.failure = RuntimeError()
    with pytest.raises(anthropic.APIError, match="failed"):
        list(claude.messages.create(model="tiny", messages=HELLO, max_tokens=9, stream=True))


def test_logits_that_are_not_finite_are_no_clean_stop(tmp_path):
    folder = write_tiny(tmp_path / "broken", edit=lambda tensors: tensors["model.norm.weight"].fill(3e38))
    with running_server(folder) as server, client_for(server) as http:
        response = http.post("/v1/completions", json={"prompt": "a"})
    assert response.status_code == 500
    assert "not finite" in response.text


def test_stopping_tells_running_and_waiting_clients(tiny, script):
    with running_server(tiny, parallel=1) as server, client_for(server) as http, ThreadPoolExecutor() as clients:
        script.gate.clear()
        running = clients.submit(http.post, "/v1/completions", json=ENDLESS | {"stream": True})
        wait_until(lambda: script.prompts)
        waiting = clients.submit(http.post, "/v1/completions", json=ENDLESS)
        wait_until(lambda: server.worker.requests == 2)
        server.worker.stop()
        script.gate.set()
        assert "stopping" in events(running.result())[-1]["error"]["message"]
        assert waiting.result().status_code == 503


def test_clients_that_never_read_give_up_their_places(tiny, small_buffers, script):
    flood = FLOOD | {"max_tokens": 300}
    with running_server(tiny, parallel=1, queue=0) as server, client_for(server) as http, leaving_client(server, flood):
        wait_until(lambda: script.prompts)
        wait_until(lambda: server.worker.requests == 0, seconds=20)
        assert http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).status_code == 200


def test_a_client_that_never_reads_is_hung_up_on(tmp_path, small_buffers, monkeypatch):
    monkeypatch.setattr(listening, "STALL_SECONDS", 0.1)
    endless = write_tiny(tmp_path / "endless", max_position_embeddings=1_000_000)
    with running_server(endless) as server, leaving_client(server, FLOOD):
        wait_until(lambda: server.worker.requests == 1)
        wait_until(lambda: server.worker.requests == 0, seconds=30)


def test_stopping_is_quiet_whatever_clients_do(tiny, small_buffers, script, caplog):
    with ExitStack() as clients, running_server(tiny) as server:
        unfinished = clients.enter_context(socket.create_connection(("127.0.0.1", urlsplit(server.url).port)))
        unfinished.sendall(b"POST /infill HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        clients.enter_context(leaving_client(server, FLOOD | {"max_tokens": 300}))
        wait_until(lambda: script.prompts)
        wait_until(lambda: server.worker.requests == 0, seconds=30)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_prompt_that_is_slow_to_tokenise_stalls_nobody(http, monkeypatch):
    encode, entered, release = Tokenizer.encode_prompt, threading.Event(), threading.Event()

    def slow(tokenizer, text, *rest, **more):
        if text == "slow":
            entered.set()
            assert release.wait(20)
        return encode(tokenizer, text, *rest, **more)

    monkeypatch.setattr(Tokenizer, "encode_prompt", slow)
    with ThreadPoolExecutor() as clients:
        waiting = clients.submit(complete, http, prompt="slow", max_tokens=1, ignore_eos=True)
        assert entered.wait(60)
        assert complete(http, prompt="a", max_tokens=3, ignore_eos=True)["finish_reason"] == "length"
        release.set()
        assert waiting.result()["finish_reason"] == "length"
