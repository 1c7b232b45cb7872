"""Errors as HTTP statuses, and in the shape that each API gives them."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mlx_run.app.server.work.errors import BusyError, InternalError, UnavailableError
from mlx_run.errors import (
    ContextOverflowError,
    Error,
    InputError,
    MemoryLimitError,
    ModelNotFoundError,
    UnsupportedError,
)


class ParameterError(InputError):
    """A request's parameter is wrong, or cannot be honoured."""

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(f"`{parameter}`: {problem}")
        self.parameter = parameter


STATUSES = {
    InputError: 400,
    UnsupportedError: 400,
    ModelNotFoundError: 404,
    BusyError: 429,
    UnavailableError: 503,
    MemoryLimitError: 507,
}
TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
OPENAI_CODES: dict[type, str] = {ContextOverflowError: "context_length_exceeded", ModelNotFoundError: "model_not_found"}


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


def error_body(path: str, error: Exception) -> dict[str, Any]:
    """The error as the API at `path` writes it. The chat page gets OpenAI's shape."""
    status = status_of(error)
    if isinstance(error, HTTPException):
        message = error.detail
    else:
        message = str(error if isinstance(error, Error) else InternalError())
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    if path.startswith("/v1/messages"):
        kind = "api_error" if status >= 500 else "request_too_large" if status == 413 else kind
        return {"type": "error", "error": {"type": kind, "message": message}}
    if path in ("/infill", "/health"):
        kind = "exceed_context_size_error" if isinstance(error, ContextOverflowError) else kind
        return {"error": {"code": status, "message": message, "type": "unavailable_error" if status == 503 else kind}}
    parameter = error.parameter if isinstance(error, ParameterError) else None
    code = "invalid_api_key" if status == 401 else OPENAI_CODES.get(type(error))
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def error_response(path: str, error: Exception) -> JSONResponse:
    status = status_of(error)
    # Unless told not to, the official clients repeat any request that ends in a 5xx.
    headers = {"Retry-After": "1"} if status in (429, 503) else {"X-Should-Retry": "false"}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
    return JSONResponse(error_body(path, error), status, headers)
