"""Reading request bodies."""

import codecs
import re
from typing import Any, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.exceptions import HTTPException
from starlette.requests import Request

from mlx_run.app.server.web.errors import ParameterError
from mlx_run.errors import InputError

MAX_BODY_BYTES = 4 * 2**20
MAX_WITH_IMAGES = 32 * 2**20
"""An agent sends again every screenshot that its tools have taken, though no model here sees one."""
TOO_LARGE = (
    f"The request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB, or {MAX_WITH_IMAGES >> 20} MiB with the "
    "images in tools' results. Send less."
)
_IMAGE_DATA = re.compile(rb'(?:"data": ?"|;base64,)[A-Za-z0-9+/=\\]{1000,}+')


def body_limit(path: str) -> int:
    return MAX_WITH_IMAGES if path.startswith(("/v1/chat/", "/v1/messages", "/v1/responses")) else MAX_BODY_BYTES


class Body(BaseModel):
    """A JSON object in a request. A null is the same as a missing key."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def parse_json(text: str | bytes) -> Any:
    """Unlike `json.loads`, refuses NaN, lone surrogates and very deep nesting, all with a ValueError."""
    return pydantic_core.from_json(text, allow_inf_nan=False)


AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, kind: type[AnyBody]) -> AnyBody:
    body = b"".join([chunk async for chunk in request.stream()])  # which the request then does not keep
    excess = len(body) - MAX_BODY_BYTES
    if excess > 0 and excess > sum(image.end() - image.start() for image in _IMAGE_DATA.finditer(body)):
        raise HTTPException(413, TOO_LARGE)
    try:
        data = parse_json(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InputError(f"The request's body is not JSON in UTF-8: {error}.") from None
    if not isinstance(data, dict):
        raise InputError("The request's body must be a JSON object.")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "model_type":
            problem = "Input should be an object"
        raise ParameterError(".".join(map(str, first["loc"]))[:200], problem[:400]) from None
