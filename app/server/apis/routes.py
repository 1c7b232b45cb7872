"""The table of API endpoints."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlx_run.app.server.apis.answer import Json
from mlx_run.app.server.apis.chat_completions import ChatRequest
from mlx_run.app.server.apis.completions import CompletionRequest
from mlx_run.app.server.apis.infill import InfillRequest
from mlx_run.app.server.apis.messages import CountRequest, MessagesRequest
from mlx_run.app.server.web.bodies import read_body
from mlx_run.app.server.work.worker import Worker


def api_routes(worker: Worker) -> list[Route]:
    def generating(path: str, kind: type[ChatRequest | CompletionRequest | InfillRequest | MessagesRequest]) -> Route:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind)
            return body.answer(worker)

        return Route(path, endpoint, methods=["POST"])

    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, CountRequest)
        return JSONResponse(await body.count(worker))

    async def health(request: Request) -> Response:
        worker.check_ready()
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        names = await asyncio.to_thread(worker.pool.names)
        return JSONResponse({"object": "list", "data": [_model(name) for name in names], "has_more": False})

    async def model(request: Request) -> Response:
        target = await worker.find(request.path_params["name"])
        return JSONResponse(_model(target.name))

    return [
        generating("/v1/chat/completions", ChatRequest),
        generating("/v1/completions", CompletionRequest),
        generating("/v1/messages", MessagesRequest),
        generating("/infill", InfillRequest),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
    ]


def _model(name: str) -> Json:
    """OpenAI and Anthropic share this path, so an entry has the fields of both. Both write an unknown date as 0."""
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "mlx-run"}
    return openai | {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
