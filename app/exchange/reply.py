"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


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

    def __str__(self) -> str:
        return self.text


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
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""
    notices: list[str] = field(default_factory=list)
    """Lines for the user, such as that old turns were dropped. Complete before the first piece."""
    stats: Stats = field(default_factory=Stats)

    def __str__(self) -> str:
        return self.text
