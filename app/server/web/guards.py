"""Who may use the server. Every request passes here before anything reads its body."""

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_run.app.server.web.errors import error_response
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.errors import InputError

MAX_BODY_BYTES = 4 * 2**20
TOO_LARGE = f"The request's body is over the limit of {MAX_BODY_BYTES // 2**20} MiB. Send less."
AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def check_exposure(settings: ServerSettings) -> None:
    if settings.api_key is not None and not re.fullmatch(r"[!-~]+", settings.api_key):
        raise InputError("The API key must be ASCII without spaces, and not empty: it travels in a header.")
    if not (settings.api_key or is_loopback(settings.host)):
        raise InputError(
            f"Other machines could reach a server on {settings.host!r}, so it needs a key. "
            "Set MLX_RUN_API_KEY or pass --api-key."
        )


def _presents(headers: Headers, expected: str) -> bool:
    """OpenAI's clients send a bearer token, and Anthropic's an X-Api-Key."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(hmac.compare_digest(offer.encode(), expected.encode()) for offer in offers)


def _limited(receive: Receive) -> Receive:
    """A chunked body declares no length, so it is counted as it comes."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        return message

    return counting


class Guards:
    def __init__(self, app: ASGIApp, settings: ServerSettings, secret: str) -> None:
        check_exposure(settings)
        self._app = app
        self._api_key = settings.api_key
        self._secret = secret
        self._exposed = not is_loopback(settings.host)
        machine = socket.gethostname().lower()
        self._names = {settings.host.lower(), machine, machine.partition(".")[0] + ".local"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            try:
                self._check(scope["path"], Headers(scope=scope))
            except HTTPException as refusal:
                return await error_response(scope["path"], refusal)(scope, receive, send)
        return await self._app(scope, _limited(receive), send)

    def _check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_own(host):
            raise HTTPException(403, "The Host header does not name this machine. Use the address that was printed.")
        linked = path == "/" or headers.get("sec-fetch-site") not in ("cross-site", "same-site")
        if not linked or headers.get("origin", f"http://{host}").lower() != f"http://{host}":
            raise HTTPException(403, "The request's Origin is another web page, and those may not use this server.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise HTTPException(413, TOO_LARGE)
        if path in ("/", "/health") or path.startswith("/app/static/"):
            return
        if path.startswith("/app/"):
            if not _presents(headers, self._secret):
                raise _unauthorised("This page lacks its secret. Open the whole address that `mlx-run serve` printed.")
        elif self._api_key and not _presents(headers, self._api_key):
            raise _unauthorised("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    def _is_own(self, host: str) -> bool:
        """A foreign name that leads here is a web page that has pointed its own DNS at this machine."""
        match = AUTHORITY.fullmatch(host)
        name = (match["ipv6"] or match["name"]) if match else ""
        return is_loopback(name) or (self._exposed and bool(name) and (name in self._names or bool(_ip_address(name))))


def _unauthorised(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
