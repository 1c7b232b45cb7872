"""The one request that every API is translated into."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mlx_run.app.api.model import Model
from mlx_run.app.engine.stream import Stream
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.tools import ToolUse
from mlx_run.app.server.web.bodies import Body
from mlx_run.app.server.work.ticket import Ticket


@dataclass(frozen=True)
class Completion:
    prompt: str | list[int]


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    think: bool | None = None


@dataclass(frozen=True)
class Generation:
    model: str | None
    task: Completion | Infill | Chat
    options: Mapping[str, Any]
    stream: bool = False
    tools: ToolUse = field(default_factory=ToolUse)

    def __post_init__(self) -> None:
        Options().merged(**self.options)  # a bad option should not wait in the queue, or load a model

    def open(self, model: Model) -> Stream:
        match self.task:
            case Completion(prompt):
                return model.stream(prompt, **self.options)
            case Infill(prefix, suffix):
                return model.stream_infill(prefix, suffix, **self.options)
            case Chat(messages, think):
                options = {**self.options, "schema": self.tools.schema() or self.options.get("schema")}
                return model.stream_chat(
                    messages, tools=self.tools.offered(), think=think, drop_old_turns=False, **options
                )

    async def pieces(self, job: Ticket) -> AsyncIterator[Piece]:
        """The job's pieces, with the tool calls that the request asked for."""
        called = False
        async for piece in job:
            if self.tools.required:
                piece = replace(piece, text="", tool_calls=())
            elif self.tools.single:
                piece = replace(piece, tool_calls=() if called else piece.tool_calls[:1])
                called = called or bool(piece.tool_calls)
            yield piece
        if self.tools.required:
            yield self.tools.read_call(job.reply)


class Sampling(Body):
    """The parameters that all three APIs share."""

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def options(self, **more: Any) -> dict[str, Any]:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p, **more}
