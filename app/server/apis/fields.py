"""Reading the APIs' requests. Clients add fields with each release, so one that we do not know is ignored."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from mlx_run.app.exchange.messages import UNSEEN, text_of
from mlx_run.app.exchange.options import REQUEST_NAMES, read_options
from mlx_run.app.server.web.bodies import Body
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.web.log import note_ignored
from mlx_run.errors import ContextOverflowError, InputError

Json = dict[str, Any]
Alternatives = Annotated[int, Field(ge=0, le=20)]

MAX_PARTS, MAX_TOOLS = 20_000, 2_000
"""Many small objects are slow to read, and others would wait meanwhile."""

UNSUPPORTED = "this server cannot honour it. Leave it out."
STATELESS = "this server keeps no conversations. Send the whole history each time."
ONLY_TEXT = "mlx-run reads only text. Leave out images, audio and documents."
OTHER_CONSTRAINTS = dict.fromkeys(
    ("grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"),
    "this server constrains a reply only by a JSON schema. Send one in this API's own field.",
)


class Echoed(Body):
    """A part of a conversation, which clients send back with additions of their own."""

    model_config = ConfigDict(extra="ignore")


class Fields(Echoed):
    """An object whose other keys are logged."""

    @model_validator(mode="before")
    @classmethod
    def _note_unknown(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = cls.known()
            for key in (key for key, value in data.items() if value is not None and key not in known):
                note_ignored(f"the field {key!r}")
        return data

    @classmethod
    @cache
    def known(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}


class ApiRequest(Fields):
    """Every API takes the table's options under their own names."""

    model_config = ConfigDict(extra="allow")

    spellings: ClassVar[Mapping[str, str]] = {}
    """This API's own names for options."""
    refused: ClassVar[Mapping[str, str]] = {}
    """The fields whose neglect would give a wrong result, and what a client that sets one is told."""

    model: str | None = None
    stream: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, data: Json) -> Json:
        for name, problem in {**OTHER_CONSTRAINTS, "lora": UNSUPPORTED, **cls.refused}.items():
            if data.get(name):
                raise ParameterError(name, problem)
        if sum(_size(data.get(name), "content") for name in ("messages", "input", "input_extra")) > MAX_PARTS:
            raise ContextOverflowError(f"A request may hold {MAX_PARTS:,} messages and parts at most. Send fewer.")
        if _size(data.get("tools"), "tools") > MAX_TOOLS:
            raise ParameterError("tools", f"there may be {MAX_TOOLS:,} at most. Send fewer.")
        return data

    @classmethod
    @cache
    def known(cls) -> set[str]:
        return {*super().known(), *REQUEST_NAMES, *cls.spellings}

    def options(self, **more: Any) -> Json:
        given = self.model_extra or {}
        options: Json = {}
        for key in (*sorted(REQUEST_NAMES), *self.spellings):
            if given.get(key) not in (None, []):
                try:
                    options |= read_options({self.spellings.get(key, key): given[key]})
                except InputError as error:
                    raise ParameterError(key, f"it {str(error).partition(' ')[2]}") from None
        return options | {name: value for name, value in more.items() if value is not None}


def _size(items: Any, inner: str) -> int:
    """An item with a list inside counts as that list's length."""
    if not isinstance(items, list):
        return 0
    insides = (item.get(inner) if isinstance(item, dict) else None for item in items)
    return sum(len(inside) or 1 if isinstance(inside, list) else 1 for inside in insides)


def as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("Input should be a string or a list of parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _reading(other: str | None) -> BeforeValidator:
    def read(content: Any) -> str:
        parts = (part if isinstance(part, dict) else {} for part in as_parts(content))
        texts = [part.get("text", part.get("refusal", other)) for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(ONLY_TEXT)
        return text_of(map(str, texts))

    return BeforeValidator(read)


Text = Annotated[str, _reading(None)]
"""A string, or a list of text parts."""
ResultText = Annotated[str, _reading(UNSEEN)]
"""What a tool gave, which the user did not choose and cannot take back."""


def keeping(what: str, *kinds: str, default: str) -> BeforeValidator:
    """For a list whose items have a `type`. The others, such as tools that a provider would run, are left out."""

    def keep(items: Any) -> Any:
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            return items
        typed = [item | {"type": item.get("type") or default} for item in items]
        for item in typed:
            if item["type"] not in kinds:
                note_ignored(f"{what} of the type {item['type']!r}")
        return [item for item in typed if item["type"] in kinds]

    return BeforeValidator(keep)


def function_tool(name: str, description: str, parameters: Json | None, strict: bool) -> Json:
    no_parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    function = {"name": name, "description": description, "parameters": parameters or no_parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def function_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
