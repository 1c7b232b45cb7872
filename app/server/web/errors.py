"""Errors as HTTP statuses, and in the shape that each API gives them."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from mlx_run.app.server.web.log import entry_of, unquoted
from mlx_run.app.server.work.errors import BusyError, InternalError, UnavailableError
from mlx_run.errors import (
    ContextOverflowError,
    Error,
    InputError,
    MemoryLimitError,
    ModelNotFoundError,
    SchemaError,
    UnsupportedError,
)


class ParameterError(InputError):
    """A request's parameter is wrong, or cannot be honoured."""

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(f"`{parameter}`: {problem}")
        self.parameter, self.problem = parameter, problem


STATUSES = {
    InputError: 400,
    UnsupportedError: 400,
    ModelNotFoundError: 404,
    SchemaError: 422,
    BusyError: 429,
    UnavailableError: 503,
    MemoryLimitError: 507,
}
TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
OPENAI_CODES: dict[type, str] = {ContextOverflowError: "context_length_exceeded", ModelNotFoundError: "model_not_found"}
# A client that hears one of these sends its whole history instead.
STATE_CODES = {"thread": "thread_unsupported_request", "previous_response_id": "previous_response_not_found"}


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    status = _status(error)
    # Unless told not to, the official clients repeat any request that ends in a 5xx.
    headers = {"Retry-After": "1"} if status in (429, 503) else {"X-Should-Retry": "false"}
    if isinstance(error, HTTPException):
        headers.update(error.headers or {})
    return JSONResponse(reported(scope, error), status, headers)


def reported(scope: Scope, error: Exception) -> dict[str, Any]:
    """Logs the error, and gives it as the request's API writes it. The chat page gets OpenAI's shape."""
    entry, path, status, message = entry_of(scope), scope["path"], _status(error), _message(error, scope["path"])
    entry.status, entry.reason = status, _reason(error, message)
    kind = TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    parameter = error.parameter if isinstance(error, ParameterError) else None
    state_code = STATE_CODES.get(parameter or "")
    if path.startswith("/v1/messages"):
        kind = "api_error" if status >= 500 else "request_too_large" if status == 413 else kind
        details = {"details": {"error_code": state_code}} if state_code else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}
    if path in ("/infill", "/health"):
        body = {"code": status, "message": message, "type": "unavailable_error" if status == 503 else kind}
        if isinstance(error, ContextOverflowError):
            body |= {"type": "exceed_context_size_error", "n_prompt_tokens": error.tokens, "n_ctx": error.context}
        return {"error": body}
    code = "invalid_api_key" if status == 401 else state_code or OPENAI_CODES.get(type(error))
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _status(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


def _message(error: Exception, path: str) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if isinstance(error, ContextOverflowError) and not path.startswith("/app/"):
        # Clients know an overflow by these words, and then shorten their history.
        if error.tokens is None or error.context is None:
            return f"prompt is too long. {error}"
        most = min(error.context, error.tokens - 1)  # one that fills the context leaves no room for a reply
        return (
            f"prompt is too long: {error.tokens} tokens > {most} maximum. "
            f"This model's maximum context length is {error.context} tokens."
        )
    return str(error if isinstance(error, Error) else InternalError())


def _reason(error: Exception, message: str) -> str:
    if isinstance(error, ParameterError):
        return f"`{error.parameter}`: {unquoted(error.problem).partition(', not ')[0]}"
    is_ours = isinstance(error, HTTPException | ContextOverflowError | MemoryLimitError | ModelNotFoundError)
    return message if is_ours else unquoted(message)
