"""The table of API endpoints."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mlx_run.app.library.installed import InstalledModel
from mlx_run.app.server.apis.chat_completions import ChatRequest
from mlx_run.app.server.apis.completions import CompletionRequest
from mlx_run.app.server.apis.fields import Json
from mlx_run.app.server.apis.infill import InfillRequest
from mlx_run.app.server.apis.messages import MessagesRequest
from mlx_run.app.server.apis.responses import ResponsesRequest
from mlx_run.app.server.web.bodies import read_body
from mlx_run.app.server.web.log import entry_of
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import ModelNotFoundError

Generating = ChatRequest | CompletionRequest | InfillRequest | MessagesRequest | ResponsesRequest


def api_routes(worker: Worker) -> list[Route]:
    def generating(path: str, kind: type[Generating]) -> Route:
        async def endpoint(request: Request) -> Response:
            body = await read_body(request, kind)
            return body.answer(worker)

        return Route(path, endpoint, methods=["POST"])

    async def count_tokens(request: Request) -> Response:
        body = await read_body(request, MessagesRequest)
        target = await worker.find(body.model, or_main=True)
        entry_of(request.scope).model = target.name
        return JSONResponse(await body.count(worker, target))

    async def health(request: Request) -> Response:
        worker.check_ready()
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        served = await asyncio.to_thread(worker.pool.served)
        return JSONResponse({"object": "list", "data": list(map(_model, served)), "has_more": False})

    async def model(request: Request) -> Response:
        target = await worker.find(name := request.path_params["name"])
        for each in await asyncio.to_thread(worker.pool.served):
            if each.name == target.name:
                return JSONResponse(_model(each))
        raise ModelNotFoundError(f"This server has no model named {name[:200]!r} that it can run.")

    return [
        generating("/v1/chat/completions", ChatRequest),
        generating("/v1/completions", CompletionRequest),
        generating("/v1/responses", ResponsesRequest),
        generating("/v1/messages", MessagesRequest),
        generating("/infill", InfillRequest),
        Route("/v1/messages/count_tokens", count_tokens, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
    ]


def _model(model: InstalledModel) -> Json:
    """OpenAI and Anthropic share this path, so an entry has the fields of both. Both write an unknown date as 0."""
    name, context = model.name, model.default_context
    openai = {"id": name, "object": "model", "created": 0, "owned_by": "mlx-run"}
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    ours = {"context_length": context, "supports_tools": model.takes_tools, "supports_reasoning": model.reasons}
    return {**openai, **anthropic, "max_input_tokens": context, **ours}
