"""Anthropic's /v1/messages, and its count of tokens."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from mlx_run.app.api.model import Model
from mlx_run.app.exchange.messages import text_of
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, new_id, runs
from mlx_run.app.server.apis.fields import (
    ONLY_TEXT,
    STATELESS,
    ApiRequest,
    Echoed,
    Fields,
    Json,
    ResultText,
    Text,
    as_parts,
    function_call,
    function_tool,
    keeping,
)
from mlx_run.app.server.apis.generation import Chat, Generation
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.pool import Target
from mlx_run.app.server.work.worker import Worker
from mlx_run.errors import ContextOverflowError

COUNTABLE = 200_000
"""A prompt is counted up to this or twice the context, whichever is more."""


class TextBlock(Echoed):
    type: Literal["text"]
    text: str


class ThinkingBlock(Echoed):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Echoed):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Echoed):
    type: Literal["tool_result"]
    tool_use_id: str
    content: ResultText = ""
    is_error: bool = False


class MediaBlock(Echoed):
    type: Literal["image", "document", "search_result"]


Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock | MediaBlock, Field(discriminator="type")]
_BLOCKS = ("text", "thinking", "tool_use", "tool_result", "image", "document", "search_result")


class Message(Echoed):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], keeping("blocks", *_BLOCKS, default="text"), BeforeValidator(as_parts)]

    def turns(self) -> Iterator[Json]:
        """Each tool result is a message of its own."""
        texts, calls, reasoning = [], [], ""
        for block in self.content:
            match block:
                case TextBlock():
                    texts.append(block.text)
                case ThinkingBlock():
                    reasoning += block.thinking
                case ToolUseBlock():
                    calls.append(function_call(block.id, block.name, block.input))
                case ToolResultBlock():
                    result = "Error: " * block.is_error + block.content
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
                case MediaBlock():
                    raise ParameterError("messages", ONLY_TEXT)
        if texts or self.role == "assistant":
            yield {"role": self.role, "content": text_of(texts), "reasoning_content": reasoning, "tool_calls": calls}


class CustomTool(Fields):
    type: Literal["custom"]
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class ToolChoice(Fields):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise ParameterError("tool_choice.name", 'it goes with the type "tool", and no other.')
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Fields):
    type: str = "disabled"
    budget_tokens: int | None = None


class OutputFormat(Echoed):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesRequest(ApiRequest):
    spellings = {"stop_sequences": "stop"}
    refused = {"thread": STATELESS}

    messages: list[Message] = Field(min_length=1)
    system: Text = ""
    tools: Annotated[list[CustomTool], keeping("tools", "custom", default="custom")] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """Where the format stood while it was in beta."""
    chat_template_kwargs: Json | None = None

    def chat(self) -> Chat:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return Chat(
            system + [turn for message in self.messages for turn in message.turns()],
            tools=[function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice=self.tool_choice.as_openai(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            think=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            reasoning_budget=self.thinking.budget_tokens,
            template_arguments=self.chat_template_kwargs,
        )

    async def count(self, worker: Worker, target: Target) -> Json:
        chat = self.chat()

        def encode(model: Model) -> list[int]:
            limit = max(COUNTABLE, 2 * model.context_length)
            try:
                return model.tokenizer.encode_chat(chat.messages, limit=limit, **chat.keywords)
            except ContextOverflowError as error:
                raise ContextOverflowError(str(error), error.tokens, model.context_length) from None

        return {"input_tokens": len(await worker.call(target, encode))}

    def answer(self, worker: Worker) -> Answer:
        output = self.output_config.format or self.output_format
        options = self.options(schema=output and output.definition)
        return MessagesAnswer(worker, Generation(self.model, [self.chat()], options, self.stream))


def _block(kind: str, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _tool_use(name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": arguments}


class MessagesAnswer(Answer):
    names_events = True
    _index = -1
    _open_kind: str | None = None
    _unfinished_calls = 0

    def whole(self, pieces: list[Piece]) -> Json:
        [piece] = pieces
        blocks = [_block(kind, text) for kind, text in runs(piece) if kind != "call"]
        return (
            self._message(blocks + [_tool_use(call.name, call.arguments) for call in piece.tool_calls]) | self._stop()
        )

    def opening(self) -> Iterable[Json]:
        yield {"type": "message_start", "message": self._message([])}

    def delta(self, index: int, piece: Piece) -> Iterable[Json]:
        for kind, run in runs(piece):
            if kind == "call":
                if run.name:
                    yield from self._begin(kind, _tool_use(run.name, {}))
                self._unfinished_calls += bool(run.name) - run.last
                delta = {"type": "input_json_delta", "partial_json": run.arguments}
            else:
                if kind != self._open_kind:
                    yield from self._begin(kind, _block(kind, ""))
                field = "thinking" if kind == "reasoning" else "text"
                delta = {"type": f"{field}_delta", field: run}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}

    def heartbeat(self) -> Iterable[Json]:
        yield {"type": "ping"}

    def closing(self) -> Iterable[Json]:
        yield from self._end()
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _begin(self, kind: str, block: Json) -> Iterator[Json]:
        yield from self._end()
        self._index, self._open_kind = self._index + 1, kind
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _end(self) -> Iterator[Json]:
        if self._open_kind:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.ticket.target.name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reply = self.ticket.reply
        if reply.finish_reason == "length":
            is_full = reply.stats.prompt_tokens + reply.stats.reply_tokens >= self.ticket.context_length
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif reply.tool_calls and not self._unfinished_calls:  # a client would run what it has of a broken one
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        stats = self.ticket.reply.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.reply_tokens,
        }
