"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class CallPart:
    """Some of a call, as it is written. The `arguments` of the parts with one index join to its JSON."""

    index: int
    name: str
    """Empty, except in a call's first part."""
    arguments: str
    last: bool
    """A call that breaks off has no last part, and so its JSON stays open."""


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability before sampling options apply, and the likeliest (token, log-probability) pairs."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Piece:
    """One step of a streamed reply. Any field may be empty."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    call_parts: tuple[CallPart, ...] = ()
    """Every call in `tool_calls` has come in these too."""

    def __str__(self) -> str:
        return self.text

    @classmethod
    def joined(cls, pieces: "Sequence[Piece]") -> "Piece":
        parts = []
        for index, group in groupby((part for piece in pieces for part in piece.call_parts), lambda part: part.index):
            run = list(group)
            parts.append(CallPart(index, run[0].name, "".join(part.arguments for part in run), run[-1].last))
        return cls(
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
            tokens=tuple(token for piece in pieces for token in piece.tokens),
            logprobs=tuple(logprob for piece in pieces for logprob in piece.logprobs),
            call_parts=tuple(parts),
        )


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache supplied."""
    reply_tokens: int = 0
    drafted_tokens: int = 0
    """Reply tokens that came from accepted drafts."""
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def prefill_rate(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.first_token_seconds if self.first_token_seconds else 0.0

    @property
    def decode_rate(self) -> float:
        """Tokens per second after the first."""
        return max(self.reply_tokens - 1, 0) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """Without the token that ended the turn."""
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """Of each prompt token but the first, if asked for. Complete before the first piece."""
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""
    notices: list[str] = field(default_factory=list)
    """Lines for the user, such as that old turns were dropped. Complete before the first piece."""
    stats: Stats = field(default_factory=Stats)
    peak_memory: int | None = None
    """That of the process that wrote it, if that was another."""

    def __str__(self) -> str:
        return self.text
