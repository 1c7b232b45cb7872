"""Reading request bodies. A parameter is honoured, harmless, or refused by name: never silently dropped."""

import codecs
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from starlette.requests import Request

from mlx_run.app.server.web.errors import ParameterError
from mlx_run.errors import InputError

UNSUPPORTED = "this server cannot honour it. Leave it out."


class Body(BaseModel):
    """A JSON object in a request. A null is the same as a missing key."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)

    harmless: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    """Parameters that we lack, and the values that ask for what happens anyway."""
    ignored: ClassVar[tuple[str, ...]] = ()
    """Labels and hints that have no bearing on a reply."""

    @model_validator(mode="before")
    @classmethod
    def _drop_harmless(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if not (value is None or key in cls.ignored or value in cls.harmless.get(key, ()))
        }


class Echoed(Body):
    """A part of an earlier reply, which clients send back with additions of their own."""

    model_config = ConfigDict(extra="ignore")


class TextPart(Echoed):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


StringAsParts = BeforeValidator(_as_parts)
Text = Annotated[list[TextPart], StringAsParts]
Strings = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def text_of(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def parse_json(text: str | bytes) -> Any:
    """Unlike `json.loads`, refuses NaN, lone surrogates and very deep nesting, all with a ValueError."""
    return pydantic_core.from_json(text, allow_inf_nan=False)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


AnyBody = TypeVar("AnyBody", bound=Body)


async def read_body(request: Request, kind: type[AnyBody]) -> AnyBody:
    try:
        data = parse_json((await request.body()).removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InputError(f"The request's body is not JSON in UTF-8: {error}.") from None
    if not isinstance(data, dict):
        raise InputError("The request's body must be a JSON object.")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        problem = UNSUPPORTED if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
        if first["type"] == "model_type":
            problem = "Input should be an object"
        if first["type"] == "literal_error" and first["ctx"]["expected"] == "'text'":
            problem = "mlx-run reads only text. Leave out images, audio and documents."
        raise ParameterError(".".join(map(str, first["loc"]))[:200], problem[:400]) from None
