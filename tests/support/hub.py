"""A stand-in for the Hugging Face hub on loopback, and a machine with no models on it."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

_LARGE = (".gguf", ".safetensors", ".bin")


def empty_machine(monkeypatch, folder):
    """Points the home folder, and so every model store, at `folder`."""
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("HF_HOME", str(folder / "hf"))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("mlx_run.app.library.ollama.FOLDERS", ("~/.ollama/models",))
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN", "OLLAMA_MODELS"):
        monkeypatch.delenv(name, raising=False)
    return folder


def add_to_ollama(machine, name, content, host="registry.ollama.ai", config=(), **layers):
    """`name` is namespace/model/tag. Other layers are texts or JSON values, by their kinds."""
    store = machine / ".ollama/models"

    def blob(kind, data):
        data = data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
        write(store / "blobs" / f"sha256-{(digest := hashlib.sha256(data).hexdigest())}", data)
        return {"mediaType": f"application/vnd.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    listed = [blob(f"ollama.image.{kind}", data) for kind, data in ({"model": content} | layers).items()]
    manifest = {"config": blob("docker.container.image.v1+json", dict(config)), "layers": listed}
    write(store / "manifests" / host / name, json.dumps(manifest).encode())
    return store / "blobs" / listed[0]["digest"].replace(":", "-")


def write(path, content=b"weights"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


class Hub:
    def __init__(self):
        self.repos = {}
        """owner/repo -> {file name: bytes}"""
        self.requests = []
        self.sent = {}
        """File name -> bytes of it sent."""
        self.refusal = None
        """(status, headers, pattern of the paths that get them)"""
        self.hiccups = {}
        """A pattern of paths -> how the next requests for them fail: a status, or None for a dropped connection."""
        self.allowance = None
        """Bytes of files to send before every connection breaks."""
        self.cut_every = None
        self.ignores_ranges = False
        self.corrupts = False

    def commit(self, repo):
        return hashlib.sha1(repr(sorted(self.repos[repo].items())).encode()).hexdigest()


@contextmanager
def running_hub(monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.hub = Hub()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr("mlx_run.app.library.transfer._RETRY_PAUSES", (0, 0))

    def stop():
        server.shutdown()
        server.server_close()

    server.hub.stop = stop
    threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
    try:
        yield server.hub
    finally:
        stop()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        path = unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        if hub.refusal and re.search(hub.refusal[2], path):
            return self._answer(hub.refusal[0], hub.refusal[1], b"<html>Not now</html>")
        if failures := next((each for where, each in hub.hiccups.items() if each and re.search(where, path)), None):
            return (status := failures.pop(0)) and self._answer(status, {"Retry-After": 0})
        match = re.fullmatch(r"/(api/models/|cdn/)?([^/]+/[^/]+)/(?:revision|resolve)/([^/]+)(?:/(.+))?", path)
        repo = next((repo for repo in hub.repos if match and repo.lower() == match[2].lower()), None)
        if repo is None:
            return self._answer(401, {"X-Error-Message": "Invalid username or password."})
        area, _, revision, name = match.groups()
        if revision not in ("main", "v1", hub.commit(repo)):
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if area == "api/models/":
            info = {"id": repo, "sha": hub.commit(repo), "siblings": [{"rfilename": name} for name in hub.repos[repo]]}
            return self._answer(200, {}, json.dumps(info).encode())
        if name not in hub.repos[repo]:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        content = hub.repos[repo][name]
        headers = {"X-Repo-Commit": hub.commit(repo), "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if name.lower().endswith(_LARGE) and not area:
            linked = {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
            location = f"http://localhost:{self.server.server_port}/cdn{quote(path)}"
            return self._answer(302, headers | linked | {"Location": location})
        return self._send_file(name, content[::-1] if hub.corrupts and area else content, headers)

    do_HEAD = do_GET

    def _send_file(self, name, content, headers):
        hub = self.server.hub
        wanted = None if hub.ignores_ranges else re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = content[int(wanted[1]) : int(wanted[2]) + 1] if wanted else content
        served = body[: hub.cut_every][: hub.allowance]
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(served)
            if hub.allowance is not None:
                hub.allowance -= len(served)
        self._answer(206 if wanted else 200, headers | {"Content-Length": len(body)}, served)

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
