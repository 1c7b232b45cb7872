"""Who may use the server. Every request passes here before anything reads its body."""

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_run.app.server.web.bodies import TOO_LARGE, body_limit
from mlx_run.app.server.web.errors import error_response
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.errors import InputError

AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::\d{1,5})?")


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def allowed_origins(settings: ServerSettings) -> list[str]:
    """As browsers write them."""
    origins = [origin.lower().removesuffix("/") for origin in settings.origins]
    for origin in origins:
        scheme, _, authority = origin.partition("://")
        if not (re.fullmatch(r"[a-z][a-z0-9+.-]*", scheme) and AUTHORITY.fullmatch(authority)):
            raise InputError(f"--allow-origin takes one origin, such as http://localhost:3000, not {origin!r}.")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins]


def _host_name(authority: str) -> str:
    match = AUTHORITY.fullmatch(authority.lower())
    return (match["ipv6"] or match["name"]) if match else ""


def check_exposure(settings: ServerSettings) -> None:
    allowed_origins(settings)
    for host in settings.hosts:
        if not _host_name(host):
            raise InputError(f"--allow-host takes one name, such as host.docker.internal, not {host!r}.")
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


def _limited(receive: Receive, limit: int) -> Receive:
    """A chunked body declares no length, so it is counted as it comes."""
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > limit:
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
        self._hosts, self._origins = set(map(_host_name, settings.hosts)), allowed_origins(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            try:
                self._check(scope["path"], Headers(scope=scope))
            except HTTPException as refusal:
                return await error_response(scope, refusal)(scope, receive, send)
        return await self._app(scope, _limited(receive, body_limit(scope.get("path", ""))), send)

    def _check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_own(_host_name(host)):
            raise HTTPException(403, f"The Host {host[:80]!r} is not this machine's name. --allow-host adds a name.")
        origin = headers.get("origin", f"http://{host}").lower()
        linked = path == "/" or headers.get("sec-fetch-site") not in ("cross-site", "same-site")
        is_invited = origin in self._origins and not path.startswith("/app/")
        if not (is_invited or (linked and origin == f"http://{host}")):
            raise HTTPException(403, "The request's Origin is another web page. --allow-origin lets one use the APIs.")
        if int(headers.get("content-length", 0)) > body_limit(path):
            raise HTTPException(413, TOO_LARGE)
        if path in ("/", "/health") or path.startswith("/app/static/"):
            return
        if path.startswith("/app/"):
            if not _presents(headers, self._secret):
                raise _unauthorised("This page lacks its secret. Open the whole address that `mlx-run serve` printed.")
        elif self._api_key and not _presents(headers, self._api_key):
            raise _unauthorised("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    def _is_own(self, name: str) -> bool:
        """A foreign name that leads here is a web page that has pointed its own DNS at this machine."""
        is_public_name = self._exposed and bool(name) and (name in self._names or bool(_ip_address(name)))
        return is_loopback(name) or is_public_name or name in self._hosts


def _unauthorised(message: str) -> HTTPException:
    return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
