"""One reply in the making: its tokens, and what they have come to as text."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from mlx_run.app.engine.prefixes import Fork
from mlx_run.app.engine.sampling import Mask, Sampler
from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import FinishReason, Logprob, Piece, Reply, Stats
from mlx_run.app.text.replies.parsing import ReplyParser

if TYPE_CHECKING:
    from mlx_run.app.text.replies.constraint import Constraint


class Job:
    def __init__(
        self,
        prompt: list[int],
        options: Options,
        room: int,
        stop_ids: frozenset[int],
        parser: ReplyParser,
        sampler: Sampler,
        constraint: "Constraint | None",
        forks: Mapping[int, Fork],
    ) -> None:
        self.tokens = prompt
        """The prompt, and then the reply so far."""
        self.options, self.sampler, self.constraint, self.forks = options, sampler, constraint, forks
        self.limit = len(prompt) + (room if options.max_tokens is None else min(room, options.max_tokens))
        self.reply = Reply(stats=Stats(prompt_tokens=len(prompt)))
        self.pieces: deque[Piece] = deque()
        self.error: Exception | None = None
        self.cancelled = self.ended = False
        self._stop_ids, self._parser = frozenset() if options.ignore_eos else stop_ids, parser
        self._emitted: list[Piece] = []
        self._started = time.perf_counter()

    @property
    def scores_prompt(self) -> bool:
        return self.options.prompt_logprobs is not None and not self.reply.tokens

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Whatever goes wrong inside ends this job and no other."""
        try:
            yield
        except Exception as error:
            self.end(None, error)

    def allowed(self, guesses: Sequence[int]) -> Sequence[Mask]:
        """The tokens that may come next, and after each of the guesses for as long as those are allowed."""
        if self.constraint and not self.ended:
            with self.failing_alone():
                return self.constraint.along(guesses)
        return [None] * (len(guesses) + 1)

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
        if self.constraint:
            self.constraint.advance(token)
        self._emit(replace(self._parser.feed(token), tokens=(token,), logprobs=logprobs))
        if self._parser.done:
            self.end("stop")
        elif len(self.tokens) >= self.limit:
            self.end("length")

    def end(self, reason: FinishReason | None, error: Exception | None = None) -> None:
        if self.ended:
            return
        if (rest := self._parser.finish(whole=reason == "stop")) != Piece():
            self._emit(rest)
        if reason == "stop" and (misfit := self._parser.misfit()):
            reason, error = None, misfit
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
