"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, Json, new_id
from mlx_run.app.server.apis.generation import Chat, Generation
from mlx_run.app.server.apis.logprobs import token_logprobs
from mlx_run.app.server.apis.openai import Alternatives, OpenAIAnswer, OpenAIRequest
from mlx_run.app.server.apis.tools import Tool, ToolUse
from mlx_run.app.server.web.bodies import Body, Echoed, Text, text_of, to_json
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.worker import Worker


class CalledFunction(Echoed):
    name: str
    arguments: Any = None


class Call(Echoed):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        rest = {key: value for key, value in self.model_dump(exclude={"role", "content"}).items() if value}
        return {"role": self.role, "content": None if self.content is None else text_of(self.content), **rest}


class Function(Body):
    name: str
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"]
    function: Function


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function"] = "auto"
    function: Function | None = None


class NamedSchema(Body):
    ignored = ("name", "description", "strict")

    definition: Json = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def definition(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ParameterError("response_format.json_schema", 'it goes with the type "json_schema", and no other.')
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class TemplateOptions(Body):
    enable_thinking: bool | None = None


class ChatRequest(OpenAIRequest):
    harmless = {
        "n": (1,),
        "store": (False,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "functions": ([],),
    }
    ignored = (
        "user",
        "safety_identifier",
        "metadata",
        "prediction",
        "cache_prompt",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    tools: list[FunctionTool] = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = Field(default_factory=ToolChoice)
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: TemplateOptions = Field(default_factory=TemplateOptions)

    def answer(self, worker: Worker) -> Answer:
        if self.top_logprobs and not self.logprobs:
            raise ParameterError("top_logprobs", "it needs `logprobs` to be true.")
        think = self.chat_template_kwargs.enable_thinking
        if think is None and self.reasoning_effort:
            think = self.reasoning_effort != "none"
        options = self.options(
            max_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            schema=self.response_format.definition(),
        )
        chat = Chat([message.for_template() for message in self.messages], think)
        generation = Generation(self.model, chat, options, self.stream, self._tool_use())
        return ChatAnswer(worker, generation, self.stream_options)

    def _tool_use(self) -> ToolUse:
        choice = self.tool_choice
        if (choice.type == "function") != (choice.function is not None):
            raise ParameterError("tool_choice.function", 'it goes with the type "function", and no other.')
        return ToolUse.chosen(
            [] if choice.type == "none" else [Tool(**tool.function.model_dump()) for tool in self.tools],
            required=choice.type in ("required", "function"),
            name=choice.function.name if choice.function else None,
            single=not self.parallel_tool_calls,
            has_schema=self.response_format.type != "text",
        )


class ChatAnswer(OpenAIAnswer):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        yield self.chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def content(self, piece: Piece) -> Json:
        calls: list[Json] = [
            {"id": new_id("call_"), "type": "function", "function": {"name": c.name, "arguments": to_json(c.arguments)}}
            for c in piece.tool_calls
        ]
        if self.generation.stream:
            calls = [{"index": index, **call} for index, call in enumerate(calls, self.call_count - len(calls))]
        parts = {"content": piece.text, "reasoning_content": piece.reasoning, "tool_calls": calls}
        said = {key: value for key, value in parts.items() if value}
        if self.generation.stream:
            return {"delta": said}
        return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None, **said}}

    def logprobs(self, piece: Piece) -> Json:
        return {"content": token_logprobs(self.job.tokenizer, piece.logprobs), "refusal": None}
