"""The tools that a request offers, and how it wants them used."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlx_run.app.exchange.reply import Piece, Reply, ToolCall
from mlx_run.app.server.web.bodies import parse_json
from mlx_run.app.server.web.errors import ParameterError

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool = False


@dataclass(frozen=True)
class ToolUse:
    """A required call is decoded as JSON under the tools' own schemas, so it is valid whatever the model's format."""

    tools: Sequence[Tool] = ()
    required: Sequence[Tool] = ()
    """The reply must be a call to one of these."""
    single: bool = False

    @classmethod
    def chosen(
        cls, tools: Sequence[Tool], *, required: bool, name: str | None, single: bool, has_schema: bool
    ) -> "ToolUse":
        candidates = [tool for tool in tools if name in (None, tool.name)] if required else []
        if required and not candidates:
            raise ParameterError("tool_choice", "it requires a tool that `tools` does not hold.")
        if not required and any(tool.strict for tool in tools):
            raise ParameterError("strict", "it can be honoured only when `tool_choice` requires a call.")
        if not required and tools and has_schema:
            raise ParameterError("tools", "a reply in a JSON format cannot call them. Send one or the other.")
        return cls(tools, candidates, single)

    def offered(self) -> list[dict[str, Any]] | None:
        functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in self.tools]
        return [{"type": "function", "function": function} for function in functions] or None

    def schema(self) -> Schema | None:
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": tool.name},
                    # With an $id of its own, a "#/..." reference inside still means the tool's schema.
                    "arguments": {**tool.parameters, "type": "object", "$id": f"urn:tool:{index}"},
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for index, tool in enumerate(self.required)
        ]
        return {"anyOf": calls} if calls else None

    def read_call(self, reply: Reply) -> Piece:
        """The required call; or, if the reply was cut short, its text."""
        try:
            return Piece(tool_calls=(ToolCall(**parse_json(reply.text)),))
        except ValueError:
            return Piece(text=reply.text)
