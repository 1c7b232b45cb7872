"""The real server on a free loopback port, for tests."""

import json
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import httpx

from mlx_run.app.server.serving import serve
from mlx_run.app.server.work.settings import ServerSettings


@contextmanager
def running_server(model=None, **settings):
    """Gives a `RunningServer`, or raises what `serve` raised."""
    settings = ServerSettings(**{"model": model and str(model), "port": 0, **settings})
    ready = Future()

    def run():
        try:
            serve(settings, ready.set_result)
        except BaseException as error:
            ready.set_exception(error)

    thread = threading.Thread(target=run, name="worker", daemon=True)
    thread.start()
    server = ready.result()
    try:
        yield server
    finally:
        server.worker.stop()
        thread.join()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def client_for(server, **options):
    return httpx.Client(base_url=server.url, timeout=60, trust_env=False, **options)


def events(response):
    """The JSON of each server-sent event."""
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]
