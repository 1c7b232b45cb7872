"""Anthropic's /v1/messages, and its count of tokens."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

from pydantic import Field

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, Json, new_id
from mlx_run.app.server.apis.generation import Chat, Generation, Sampling
from mlx_run.app.server.apis.tools import Tool, ToolUse
from mlx_run.app.server.web.bodies import Body, Echoed, StringAsParts, Strings, Text, TextPart, text_of, to_json
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.worker import Worker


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
    content: Text = []
    is_error: bool = False


Block = Annotated[TextPart | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(Echoed):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], StringAsParts]

    def for_template(self) -> Iterator[Json]:
        """Templates take each tool result as a message of its own."""
        texts, calls, reasoning = [], [], ""
        for block in self.content:
            match block:
                case TextPart():
                    texts.append(block)
                case ThinkingBlock():
                    reasoning += block.thinking
                case ToolUseBlock():
                    function = {"name": block.name, "arguments": block.input}
                    calls.append({"id": block.id, "type": "function", "function": function})
                case ToolResultBlock():
                    result = ("Error: " if block.is_error else "") + text_of(block.content)
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
        if texts or self.role == "assistant":
            rest = {"reasoning_content": reasoning, "tool_calls": calls}
            yield {"role": self.role, "content": text_of(texts)} | {key: value for key, value in rest.items() if value}


class CustomTool(Body):
    harmless = {"defer_loading": (False,), "allowed_callers": (["direct"],)}
    ignored = ("cache_control", "eager_input_streaming")

    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: Json
    strict: bool = False


class ToolChoice(Body):
    type: Literal["none", "auto", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    harmless = {"display": ("summarized",)}
    ignored = ("budget_tokens",)  # a target, not a limit, in Anthropic's API too

    type: Literal["disabled", "enabled", "adaptive"] = "disabled"


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Body):
    harmless = {"effort": ("high",)}

    format: OutputFormat | None = None


class CountRequest(Sampling):
    harmless = {"service_tier": ("auto", "standard_only"), "speed": ("standard",)}
    ignored = ("metadata", "cache_control")

    messages: list[Message] = Field(min_length=1)
    system: Text = []
    tools: list[CustomTool] = []
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: Thinking = Field(default_factory=Thinking)
    output_config: OutputConfig = Field(default_factory=OutputConfig)

    def chat(self) -> Chat:
        system = [{"role": "system", "content": text}] if (text := text_of(self.system)) else []
        turns = [turn for message in self.messages for turn in message.for_template()]
        return Chat(system + turns, think=self.thinking.type != "disabled")

    def tool_use(self) -> ToolUse:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise ParameterError("tool_choice.name", 'it goes with the type "tool", and no other.')
        tools = [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        return ToolUse.chosen(
            [] if choice.type == "none" else tools,
            required=choice.type in ("any", "tool"),
            name=choice.name,
            single=choice.disable_parallel_tool_use,
            has_schema=self.output_config.format is not None,
        )

    async def count(self, worker: Worker) -> Json:
        chat, tools = self.chat(), self.tool_use().offered()
        tokens = await worker.call(
            self.model, lambda model: model.tokenizer.encode_chat(chat.messages, tools=tools, think=chat.think)
        )
        return {"input_tokens": len(tokens)}


class MessagesRequest(CountRequest):
    max_tokens: int
    stop_sequences: Strings | None = None

    def answer(self, worker: Worker) -> Answer:
        if self.messages[-1].role == "assistant":
            raise ParameterError("messages", "an assistant's message cannot be continued. End with the user's.")
        output = self.output_config.format
        schema = output.definition if output else None
        options = self.options(max_tokens=self.max_tokens, stop=self.stop_sequences, schema=schema)
        return MessagesAnswer(worker, Generation(self.model, self.chat(), options, self.stream, self.tool_use()))


def _blocks(piece: Piece) -> Iterator[Json]:
    if piece.reasoning:
        yield {"type": "thinking", "thinking": piece.reasoning, "signature": ""}
    if piece.text:
        yield {"type": "text", "text": piece.text}
    for call in piece.tool_calls:
        yield {"type": "tool_use", "id": new_id("toolu_"), "name": call.name, "input": call.arguments}


class MessagesAnswer(Answer):
    _index = -1
    _open_block: str | None = None

    def event(self, data: Json) -> bytes:
        return f"event: {data['type']}\n".encode() + super().event(data)

    def whole(self, piece: Piece) -> Json:
        return self._message(list(_blocks(piece))) | self._stop()

    def opening(self) -> Iterable[Json]:
        yield {"type": "message_start", "message": self._message([])}

    def delta(self, piece: Piece) -> Iterable[Json]:
        for block in _blocks(piece):
            kind = block["type"]
            if kind == "tool_use":
                yield from self._begin(block | {"input": {}})
                delta = {"type": "input_json_delta", "partial_json": to_json(block["input"])}
            else:
                if kind != self._open_block:
                    yield from self._begin(block | {kind: ""})
                delta = {"type": f"{kind}_delta", kind: block[kind]}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}

    def closing(self) -> Iterable[Json]:
        yield from self._end()
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end()
        self._index, self._open_block = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _end(self) -> Iterator[Json]:
        if self._open_block:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.job.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        reply = self.job.reply
        if self.finish_reason == "length":
            limited = reply.stats.reply_tokens >= self.generation.options["max_tokens"]
            reason = "max_tokens" if limited else "model_context_window_exceeded"
        else:
            reason = "tool_use" if self.call_count else "stop_sequence" if reply.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string if reason == "stop_sequence" else None}

    def _usage(self) -> Json:
        stats = self.job.reply.stats
        return {
            "input_tokens": stats.prompt_tokens - stats.cached_tokens,
            "cache_read_input_tokens": stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": stats.reply_tokens,
        }
