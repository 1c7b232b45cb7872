"""One line for each request to the APIs. Nothing of a prompt or a reply gets into it."""

import logging
import re
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_run.app.exchange.reply import Stats

CLIENT_LEFT = 499
MAX_IGNORED = 200

log = logging.getLogger(__name__)
_ignored: set[str] = set()
_KEY = "mlx_run.entry"


@dataclass
class Entry:
    status: int = CLIENT_LEFT
    model: str = ""
    replies: list[Stats] = field(default_factory=list)
    reason: str = ""

    def __str__(self) -> str:
        parts = [f"{self.status} {self.model}".strip()]
        if prompt := sum(stats.prompt_tokens for stats in self.replies):
            cached = sum(stats.cached_tokens for stats in self.replies)
            written = sum(stats.reply_tokens for stats in self.replies)
            first = self.replies[0]
            parts += [f"{prompt} prompt tokens ({cached} cached) in {first.first_token_seconds:.2f} s"]
            parts += [f"{written} reply tokens at {first.decode_rate:.1f} tok/s"]
        return ", ".join(parts) + f": {self.reason}" * bool(self.reason)


def entry_of(scope: Scope) -> Entry:
    """What will be logged when the request is over."""
    entry: Entry = scope[_KEY]
    return entry


def unquoted(message: str) -> str:
    """As far as a message is in our own words. After a colon or a quotation mark it may repeat a prompt's."""
    return re.split(r""":\s|\s['"`\[{]""", message, maxsplit=1)[0]


def note_ignored(what: str) -> None:
    if (what := what[:80]) not in _ignored and len(_ignored) < MAX_IGNORED:
        _ignored.add(what)
        log.info("Ignoring %s, in this request and later ones.", what)


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = scope[_KEY] = Entry()

        async def noting(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            path = scope.get("path", "/")
            is_page = path in ("/", "/favicon.ico") or path.startswith("/app/")
            if path != "/health" and (not is_page or entry.status in (401, 403)):
                log.info("%s %s %s", scope["method"][:10], path[:80], entry)
