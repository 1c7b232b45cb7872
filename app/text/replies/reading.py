"""Sets up what reads a reply, and what constrains it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.messages import Message, checked_messages
from mlx_run.app.exchange.options import Options
from mlx_run.app.text.dialects.dialect import ends_with
from mlx_run.app.text.prompts.chat_template import continuation
from mlx_run.app.text.replies.parsing import Expected, ReplyParser
from mlx_run.app.text.schemas import checked_schema
from mlx_run.app.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from mlx_run.app.text.replies.constraint import Constraint

_PROMPT_TAIL = 64  # tokens: enough for a marker and some line breaks, even byte by byte
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def reply_reader(
    tokenizer: Tokenizer,
    prompt: Sequence[int],
    options: Options,
    logit_count: int,
    chat: ChatOptions | None = None,
    messages: Sequence[Message] = (),
) -> "tuple[ReplyParser, Constraint | None]":
    """For a raw prompt, or for the one that `messages` and `chat` gave."""
    expected = _expected(tokenizer, prompt, chat, messages) if chat and tokenizer.has_template else Expected()
    if options.schema is not None:
        expected = replace(expected, answer=checked_schema(options.schema))
    may_reason = expected.in_reasoning or not expected.is_past_reasoning
    budget = chat.reasoning_budget if chat and may_reason else None
    constraint = None
    if expected.answer or expected.arguments or budget is not None:
        from mlx_run.app.text.replies.constraint import Constraint

        constraint = Constraint(tokenizer, expected, logit_count, budget)
    return ReplyParser(tokenizer, expected, options.stop), constraint


def _expected(tokenizer: Tokenizer, prompt: Sequence[int], chat: ChatOptions, messages: Sequence[Message]) -> Expected:
    dialect, tail = tokenizer.dialect, tokenizer.decode(prompt[-_PROMPT_TAIL:])
    begun = continuation(checked_messages(messages[-1:]), dialect.reasoning) if messages else None
    in_reasoning = not begun.answer if begun else ends_with(tail, dialect.reasoning.start)
    is_off = chat.thinks is False and not dialect.answer_start  # where an answer has a header, so may reasoning
    bound = {name: tool for name, tool in chat.callable_tools.items() if chat.must_call or tool.get("strict")}
    return Expected(
        dialect,
        is_chat=True,
        in_reasoning=in_reasoning,
        is_past_reasoning=not in_reasoning and (bool(begun) or is_off),
        is_continued=bool(begun),
        said=begun.answer if begun else "",
        tools=chat.callable_tools,
        arguments={name: checked_schema(tool.get("parameters") or _NO_PARAMETERS) for name, tool in bound.items()},
        must_call=chat.must_call,
        one_call=chat.parallel_tool_calls is False or isinstance(chat.tool_choice, Mapping),
    )
