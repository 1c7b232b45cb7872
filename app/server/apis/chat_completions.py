"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from mlx_run.app.exchange.reply import CallPart, Piece
from mlx_run.app.server.apis.answer import Answer, finished_calls, new_id
from mlx_run.app.server.apis.fields import (
    ONLY_TEXT,
    Alternatives,
    Echoed,
    Fields,
    Json,
    function_call,
    function_tool,
    keeping,
)
from mlx_run.app.server.apis.generation import Chat, Generation
from mlx_run.app.server.apis.logprobs import token_logprobs
from mlx_run.app.server.apis.openai import OpenAIAnswer, OpenAIRequest
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.worker import Worker


class Function(Fields):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Fields):
    type: Literal["function"]
    function: Function


class NamedSchema(Echoed):
    definition: Json = Field(alias="schema")


class ResponseFormat(Echoed):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    beside: Json | None = Field(default=None, alias="schema")
    """Where the Responses API and llama.cpp have it."""

    def definition(self, where: str) -> Json | None:
        given = self.json_schema.definition if self.json_schema else self.beside
        if self.type == ("json_schema" if given is None else "text"):
            raise ParameterError(where, 'a schema goes with the type "json_schema", and that type needs one.')
        return {"type": "object"} if given is None and self.type == "json_object" else given


class Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None
    max_tokens: int | None = None


class ChatRequest(OpenAIRequest):
    spellings = {"max_completion_tokens": "max_tokens"}
    refused = {"functions": "it is OpenAI's retired form. Send `tools`.", "audio": ONLY_TEXT}

    messages: list[Json] = Field(min_length=1)
    modalities: list[Literal["text"]] = []
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    tools: Annotated[list[FunctionTool], keeping("tools", "function", default="function")] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget: int | None = Field(None, ge=-1)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    chat_template_kwargs: Json | None = None

    def answer(self, worker: Worker) -> Answer:
        if self.top_logprobs and not self.logprobs:
            raise ParameterError("top_logprobs", "it needs `logprobs` to be true.")
        schema = self.response_format.definition("response_format")
        options = self.options(
            logprobs=self.top_logprobs if self.logprobs else None, schema=self.json_schema if schema is None else schema
        )
        chat = Chat(
            self.messages,
            tools=[function_tool(**dict(tool.function)) for tool in self.tools],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort or self.reasoning.effort,
            reasoning_budget=self.reasoning.max_tokens
            if self.reasoning_budget in (None, -1)
            else self.reasoning_budget,
            template_arguments=self.chat_template_kwargs,
        )
        return ChatAnswer(worker, Generation(self.model, [chat], options, self.stream, self.n), self.stream_options)


def _call(part: CallPart) -> Json:
    if part.name:
        return function_call(new_id("call_"), part.name, part.arguments)
    return {"function": {"arguments": part.arguments}}


class ChatAnswer(OpenAIAnswer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        for index in range(len(self.tickets)):
            yield self.chunk([{"index": index, "delta": delta, "logprobs": None, "finish_reason": None}])

    def content(self, piece: Piece) -> Json:
        if self.generation.stream:
            calls = [{"index": part.index, **_call(part)} for part in piece.call_parts]
        else:
            calls = list(map(_call, finished_calls(piece)))
        parts = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        said = {key: value for key, value in parts.items() if value}
        if self.generation.stream:
            return {"delta": said}
        return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None, **said}}

    def logprobs(self, index: int, piece: Piece) -> Json:
        return {"content": token_logprobs(self.tickets[index].tokenizer, piece.logprobs), "refusal": None}
