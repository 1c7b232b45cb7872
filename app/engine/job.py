"""One reply in the making: its tokens, and what they have come to as text."""

import time
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING

from mlx_run.app.engine.drafting import Drafter
from mlx_run.app.engine.sampling import Sampler
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import FinishReason, Logprob, Piece, Reply, Stats
from mlx_run.app.text.parsing import ReplyParser
from mlx_run.archs.network import Cache

if TYPE_CHECKING:
    from mlx_run.app.text.constraint import Constraint


class Job:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        room: int,
        stop_ids: frozenset[int],
        parser: ReplyParser,
        sampler: Sampler,
        drafter: Drafter | None,
        constraint: "Constraint | None",
    ) -> None:
        self.tokens = prompt
        """The prompt, and then the reply so far."""
        self.options, self.sampler, self.drafter, self.constraint = options, sampler, drafter, constraint
        self.limit = len(prompt) + (room if options.max_tokens is None else min(room, options.max_tokens))
        self.cache: Cache | None = None
        self.fed = 0
        """How many tokens have gone into the cache."""
        self.reply = Reply(stats=Stats(prompt_tokens=len(prompt)))
        self.pieces: deque[Piece] = deque()
        self.error: Exception | None = None
        self.cancelled = self.ended = False
        self._stop_ids, self._parser = frozenset() if options.ignore_eos else stop_ids, parser
        self._emitted: list[Piece] = []
        self._started = time.perf_counter()

    def accept(self, token: int, logprobs: tuple[Logprob, ...]) -> None:
        """Add a sampled token, which may end the reply."""
        stats, elapsed = self.reply.stats, time.perf_counter() - self._started
        stats.first_token_seconds = stats.first_token_seconds or elapsed
        self.tokens.append(token)
        if token in self._stop_ids:
            self.end("stop")
            return
        stats.reply_tokens += 1
        stats.decode_seconds = elapsed - stats.first_token_seconds
        self.sampler.record(token)
        if self.drafter:
            self.drafter.add(token)
        if self.constraint:
            self.constraint.advance(token)
        self._emit(replace(self._parser.feed(token), tokens=(token,), logprobs=logprobs))
        if self._parser.stop_string is not None:
            self.end("stop")
        elif len(self.tokens) >= self.limit:
            self.end("length")

    def end(self, reason: FinishReason | None, error: Exception | None = None) -> None:
        if self.ended:
            return
        if (rest := self._parser.finish()) != Piece():
            self._emit(rest)
        reply = self.reply
        reply.text = "".join(piece.text for piece in self._emitted)
        reply.reasoning = "".join(piece.reasoning for piece in self._emitted)
        reply.stop_string = self._parser.stop_string
        reply.finish_reason = "tool_calls" if reason == "stop" and reply.tool_calls else reason
        self.error, self.ended = error, True

    def _emit(self, piece: Piece) -> None:
        self.reply.tokens += piece.tokens
        self.reply.logprobs += piece.logprobs
        self.reply.tool_calls += piece.tool_calls
        self._emitted.append(piece)
        self.pieces.append(piece)
