"""The chat page's addresses. The server's guards ask for the page's secret on all under /app/ but the static files."""

from io import BytesIO
from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Route

from mlx_run.app.server.page.conversations import Conversations
from mlx_run.app.server.page.models import Models
from mlx_run.app.server.work.worker import Worker
from mlx_run.app.system.plaintext import read_text

STATIC = Path(__file__).parent / "static"
# Spelt out, because a browser runs no module under the wrong type and the system's own table may give one.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # Or a link's host would be looked up before anyone clicked it.
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def _file_route(address: str, file: Path) -> Route:
    async def send(request: Request) -> Response:
        return FileResponse(file, headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])

    return Route(address, send)


async def _decode_attachment(request: Request) -> Response:
    return JSONResponse(
        {"text": read_text(BytesIO(await request.body()), request.query_params.get("name", "The file"))}
    )


def page_routes(worker: Worker) -> list[BaseRoute]:
    conversations, models = Conversations(worker), Models(worker.pool)
    one = "/app/conversations/{id}"
    return [
        _file_route("/", STATIC / "index.html"),
        *(_file_route(f"/app/static/{file.name}", file) for file in STATIC.iterdir() if file.suffix in MEDIA_TYPES),
        Route("/app/conversations", conversations.index),
        Route(one, conversations.show),
        Route(one, conversations.change, methods=["PATCH"]),
        Route(one, conversations.delete, methods=["DELETE"]),
        Route(f"{one}/undelete", conversations.undelete, methods=["POST"]),
        Route(f"{one}/reply", conversations.watch),
        Route(f"{one}/reply", conversations.stop, methods=["DELETE"]),
        Route("/app/state", conversations.state, methods=["GET", "PUT"]),
        Route("/app/replies", conversations.ask, methods=["POST"]),
        Route("/app/attachments", _decode_attachment, methods=["POST"]),
        Route("/app/models", models.index),
        Route("/app/download", models.download, methods=["GET", "POST", "DELETE"]),
    ]
