"""Every server here listens on loopback. The rules for other addresses are tested on the application alone."""

import asyncio
import socket
from dataclasses import replace
from urllib.parse import urlsplit

import httpx
import pytest
from support.server import client_for, running_server

from mlx_run.app.server.application import create_app
from mlx_run.app.server.serving import serve
from mlx_run.app.server.web.bodies import MAX_BODY_BYTES
from mlx_run.app.server.web.secret import page_secret
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error, InputError

BODY = {"prompt": "a", "max_tokens": 1}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8080"])
def test_own_host_and_origin_pass(http, host):
    assert http.post("/v1/completions", json=BODY, headers={"Host": host, "Origin": f"http://{host}"}).is_success


@pytest.mark.parametrize("path", ["/", "/health", "/v1/models", "/app/conversations"])
@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": host} for host in ["foreign.test", "localhost.foreign.test", "127.0.0.1.foreign.test", "0.0.0.0"]),
        *({"Host": host} for host in ["foreign.test@localhost", "localhost:80/a", "192.0.2.1", "[::1", ""]),
        *({"Origin": origin} for origin in ["https://foreign.test", "null", "http://127.0.0.1:1", ""]),
    ],
    ids=str,
)
def test_foreign_host_or_origin_is_refused(http, path, headers):
    response = http.get(path, headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


def test_another_site_may_link_to_the_page_and_nothing_else(http):
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert http.get("/v1/models", headers=headers).status_code == 403
    assert http.get("/", headers=headers).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_body_limit(http, chunked):
    def post(size):
        body = b'{"prompt": "a", "max_tokens": 1}'.ljust(size)
        return http.post("/v1/completions", content=iter([body]) if chunked else body)

    assert post(MAX_BODY_BYTES).status_code == 200
    refusal = post(MAX_BODY_BYTES + 1)
    assert refusal.status_code == 413
    assert "4 MiB" in refusal.json()["error"]["message"]


def test_only_images_may_take_a_body_past_the_limit(http):
    def post(part):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [part]}]}
        return http.post("/v1/messages", json={"messages": [result], "max_tokens": 1}).status_code

    data = "a" * MAX_BODY_BYTES
    assert post({"type": "image", "source": {"type": "base64", "data": data}}) == 200
    assert post({"type": "text", "text": data}) == 413


def test_api_key_and_page_secret_each_open_only_their_own(tiny):
    with running_server(tiny, api_key="sesame") as server, client_for(server) as http:
        secret = urlsplit(server.page_url).fragment.removeprefix("secret=")
        offers = [
            {},
            bearer("sesam"),
            {"X-Api-Key": b"\xe9"},
            bearer(secret),
            bearer("sesame"),
            {"X-Api-Key": "sesame"},
        ]
        api = [http.post("/v1/completions", json=BODY, headers=headers).status_code for headers in offers]
        page = [http.get("/app/conversations", headers=headers).status_code for headers in offers]
        assert api == [401, 401, 401, 401, 200, 200]
        assert page == [401, 401, 401, 200, 401, 401]
        for path in ("/", "/health"):
            response = http.get(path)
            assert response.status_code == 200
            assert secret not in response.text + str(response.headers)


@pytest.mark.parametrize("path", ["/app/conversations", "/%61pp/conversations", "/app/static/%2e%2e/conversations"])
def test_saved_conversations_need_the_secret_on_loopback_too(http, path):
    assert http.get(path).status_code in (401, 404)


def test_the_secret_is_private_and_lasts(home):
    secret, path = page_secret(), home / "page-secret"
    assert page_secret() == secret
    assert path.stat().st_mode & 0o777 == 0o600
    path.unlink()
    assert page_secret() != secret


@pytest.mark.parametrize("spoil", [lambda path: path.write_text(""), lambda path: path.chmod(0o644)])
def test_an_empty_or_shared_secret_is_not_used(home, spoil):
    page_secret()
    spoil(home / "page-secret")
    with pytest.raises(Error, match="Delete it"):
        page_secret()


@pytest.mark.parametrize("key", [None, ""])
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.foreign.test"])
def test_any_other_address_needs_a_key(monkeypatch, host, key):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to listen"))
    with pytest.raises(InputError, match="key"):
        serve(ServerSettings(host=host, api_key=key), print)


def test_another_address_answers_to_its_own_names_with_the_key(machine):
    def status(settings, host, headers):
        async def get():
            transport = httpx.ASGITransport(create_app(Worker(settings)))
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
                return (await client.get("/v1/models", headers={"Host": host, **headers})).status_code

        return asyncio.run(get())

    exposed = ServerSettings(host="0.0.0.0", api_key="sesame")
    for host in ("192.0.2.1:8080", "[2001:db8::1]", socket.gethostname()):
        assert (status(exposed, host, bearer("sesame")), status(exposed, host, {})) == (200, 401)
    assert status(exposed, "foreign.test", bearer("sesame")) == 403
    assert status(replace(exposed, host="127.0.0.1"), "192.0.2.1", bearer("sesame")) == 403


def test_a_named_origin_and_host_may_use_the_apis_and_no_more(tiny):
    friend, other = {"Origin": "https://app.test", "Sec-Fetch-Site": "cross-site"}, {"Origin": "https://other.test"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    settings = {"origins": ["https://App.test:443/"], "hosts": ["Proxy.test"], "api_key": "sesame"}
    with running_server(tiny, **settings) as server, client_for(server) as http:

        def post(headers):
            response = http.post("/v1/completions", json=BODY, headers=headers)
            return response.status_code, response.headers.get("access-control-allow-origin")

        preflights = [http.options("/v1/completions", headers=page | asking).status_code for page in (friend, other)]
        assert preflights == [200, 400]
        assert post(friend) == (401, "https://app.test")
        assert post(friend | bearer("sesame")) == (200, "https://app.test")
        assert post(other | bearer("sesame")) == (403, None)
        assert [post({"Host": host} | bearer("sesame"))[0] for host in ("proxy.test:81", "other.test")] == [200, 403]
        assert http.get("/app/conversations", headers=friend | bearer(page_secret())).status_code == 403


@pytest.mark.parametrize(
    "wrong",
    [*({"origins": [each]} for each in ("*", "null", "app.test", "https://app.test/a")), {"hosts": ["*"]}],
    ids=str,
)
def test_only_what_is_named_can_be_allowed(wrong):
    with pytest.raises(InputError, match="--allow-"):
        serve(ServerSettings(port=0, **wrong), print)
