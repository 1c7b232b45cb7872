"""OpenAI's /v1/responses: the request. It is stateless, so `input` holds the whole conversation."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mlx_run.app.exchange.messages import text_of
from mlx_run.app.server.apis.answer import Answer
from mlx_run.app.server.apis.chat_completions import Function, Reasoning, ResponseFormat
from mlx_run.app.server.apis.fields import (
    STATELESS,
    UNSUPPORTED,
    ApiRequest,
    Echoed,
    Fields,
    Json,
    ResultText,
    Text,
    function_call,
    function_tool,
    keeping,
)
from mlx_run.app.server.apis.generation import Chat, Generation
from mlx_run.app.server.apis.response_items import ResponsesAnswer
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.worker import Worker

FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def _flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a tool: templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class MessageItem(Echoed):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class ReasoningItem(Echoed):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class CallItem(Echoed):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class OutputItem(Echoed):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: ResultText


class StoredItem(Echoed):
    """It stands for history that only OpenAI holds."""

    type: Literal["item_reference", "compaction"]


Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem | StoredItem, Field(discriminator="type")]
_CALLS = ("function_call", "custom_tool_call", "function_call_output", "custom_tool_call_output")
_KNOWN_ITEMS = keeping(
    "input items", "message", "reasoning", *_CALLS, "item_reference", "compaction", default="message"
)


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class FlatTool(Function):
    """A custom tool takes free text, which the model gives as a function's one argument."""

    type: Literal["function", "custom"]
    format: Json = {}

    def offered(self, name: str) -> Json:
        if self.type == "function":
            return function_tool(name, self.description, self.parameters, self.strict)
        grammar = f"\n`input` follows this grammar:\n{rules}" if (rules := self.format.get("definition")) else ""
        return function_tool(name, self.description + grammar, FREE_TEXT, strict=True)


class Namespace(Echoed):
    type: Literal["namespace"]
    name: str
    tools: Annotated[list[FlatTool], keeping("tools", "function", "custom", default="function")]


class TextOptions(Fields):
    format: ResponseFormat = Field(default_factory=ResponseFormat)


class ResponsesRequest(ApiRequest):
    spellings = {"max_output_tokens": "max_tokens"}
    refused = {"previous_response_id": STATELESS, "conversation": STATELESS}
    refused |= {"prompt": UNSUPPORTED, "background": UNSUPPORTED}

    input: Annotated[list[Item], _KNOWN_ITEMS, BeforeValidator(_as_items)]
    instructions: str = ""
    tools: Annotated[
        list[Annotated[FlatTool | Namespace, Field(discriminator="type")]],
        keeping("tools", "function", "custom", "namespace", default="function"),
    ] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json | None = None

    def answer(self, worker: Worker) -> Answer:
        tools = {_flat_name(namespace, tool.name): (namespace, tool) for namespace, tool in self._flat_tools()}
        choice, allowed = self._choice()
        chat = Chat(
            self._messages(),
            drop_old_turns=self.truncation == "auto",
            tools=[tool.offered(name) for name, (_, tool) in tools.items() if allowed is None or tool.name in allowed],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            reasoning_budget=self.reasoning.max_tokens,
            template_arguments=self.chat_template_kwargs,
        )
        options = self.options(schema=self.text.format.definition("text.format"))
        identities = {
            name: {"type": "function_call" if tool.type == "function" else "custom_tool_call", "name": tool.name}
            | ({"namespace": namespace} if namespace else {})
            for name, (namespace, tool) in tools.items()
        }
        repeated: Json = {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls, "tools": []}
        generation = Generation(self.model, [chat], options, self.stream)
        return ResponsesAnswer(worker, generation, identities, repeated, summarise=bool(self.reasoning.summary))

    def _flat_tools(self) -> Iterator[tuple[str | None, FlatTool]]:
        for tool in self.tools:
            yield from ((tool.name, each) for each in tool.tools) if isinstance(tool, Namespace) else [(None, tool)]

    def _choice(self) -> tuple[str | Json, list[object] | None]:
        """As Chat Completions has it, and the only tools that may be called."""
        match self.tool_choice:
            case str(mode):
                return mode, None
            case {"type": "function" | "custom", "name": str(name)} as named:
                return {"function": {"name": _flat_name(str(named.get("namespace") or ""), name)}}, None
            case {"type": "allowed_tools", "mode": str(mode), "tools": list(tools)}:
                return mode, [tool.get("name") for tool in tools if isinstance(tool, dict)]
        raise ParameterError("tool_choice", "it may require only a function or a custom tool.")

    def _messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls come as items of their own, and make one message."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []})
            return messages[-1]

        for item in self.input:
            match item:
                case MessageItem(role="assistant"):
                    said = turn()
                    said["content"] = text_of(filter(None, (said["content"], item.content)))
                case MessageItem():
                    messages.append({"role": item.role, "content": item.content})
                case ReasoningItem() if text := item.content or item.summary:
                    turn()["reasoning_content"] += text
                case CallItem():
                    arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                    call = function_call(item.call_id, _flat_name(item.namespace, item.name), arguments)
                    turn()["tool_calls"].append(call)
                case OutputItem():
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
                case StoredItem():
                    raise ParameterError("input", f"it holds an item of the type {item.type}, but {STATELESS}")
        if not messages:
            raise ParameterError("input", "it holds no message.")
        return messages
