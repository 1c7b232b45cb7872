"""The ASGI application: the APIs and the chat page, behind the guards."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from mlx_run.app.server.apis.routes import api_routes
from mlx_run.app.server.page.routes import page_routes
from mlx_run.app.server.web.errors import error_response
from mlx_run.app.server.web.guards import Guards, allowed_origins
from mlx_run.app.server.web.log import CLIENT_LEFT, RequestLog
from mlx_run.app.server.web.secret import page_secret
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import Error

NO_ENDPOINT = (
    "There is no such endpoint. This server has /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages, "
    "/v1/models, /infill and /health."
)


def create_app(worker: Worker) -> ASGIApp:
    async def refuse(request: Request, error: Exception) -> Response:
        return (
            Response(None, CLIENT_LEFT) if isinstance(error, ClientDisconnect) else error_response(request.scope, error)
        )

    async def no_endpoint(*_: object) -> None:
        raise HTTPException(404, NO_ENDPOINT)

    middleware = [Middleware(Guards, worker.settings, page_secret())]
    if origins := allowed_origins(worker.settings):
        middleware.insert(0, Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], allow_private_network=True))
    app = Starlette(
        routes=[*api_routes(worker), *page_routes(worker)],
        middleware=middleware,
        exception_handlers=dict.fromkeys((Error, HTTPException, ClientDisconnect, Exception), refuse),
    )
    app.router.default = no_endpoint
    return RequestLog(app)
