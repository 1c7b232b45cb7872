"""The ASGI application: the APIs and the chat page, behind the guards."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mlx_run.app.server.apis.routes import api_routes
from mlx_run.app.server.page.routes import page_routes
from mlx_run.app.server.web.errors import error_response
from mlx_run.app.server.web.guards import Guards
from mlx_run.app.server.web.secret import page_secret
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error

NO_ENDPOINT = (
    "There is no such endpoint. This server has /v1/chat/completions, /v1/completions, /v1/messages, /v1/models, "
    "/infill and /health."
)


def create_app(worker: Worker, settings: ServerSettings) -> Starlette:
    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(request.scope["path"], error)

    async def no_endpoint(*_: object) -> None:
        raise HTTPException(404, NO_ENDPOINT)

    app = Starlette(
        routes=[*api_routes(worker), *page_routes(worker)],
        middleware=[Middleware(Guards, settings, page_secret())],
        exception_handlers=dict.fromkeys((Error, HTTPException, ClientDisconnect, Exception), refuse),
    )
    app.router.default = no_endpoint
    return app
