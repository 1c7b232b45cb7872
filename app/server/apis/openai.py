"""What OpenAI's two endpoints for completions share."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from pydantic import Field

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, new_id
from mlx_run.app.server.apis.fields import ApiRequest, Fields, Json
from mlx_run.app.server.apis.generation import Generation
from mlx_run.app.server.work.worker import Worker

MAX_CHOICES = 128


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAIRequest(ApiRequest):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    json_schema: Json | None = None
    """llama.cpp's."""


class OpenAIAnswer(Answer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    end_of_stream = b"data: [DONE]\n\n"

    def __init__(self, worker: Worker, generation: Generation, stream_options: StreamOptions) -> None:
        super().__init__(worker, generation)
        self._id = new_id(self.id_prefix)
        self._include_usage = stream_options.include_usage

    @abstractmethod
    def content(self, piece: Piece) -> Json:
        """What a choice says, whole or in a chunk."""

    @abstractmethod
    def logprobs(self, index: int, piece: Piece) -> Json: ...

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(index, piece, last=True) for index, piece in enumerate(pieces)]
        return {**self._envelope(self.whole_object, choices), "usage": self._usage()}

    def delta(self, index: int, piece: Piece) -> Iterable[Json]:
        if piece.text or piece.reasoning or piece.call_parts or piece.logprobs:
            yield self.chunk([self._choice(index, piece)])

    def heartbeat(self) -> Iterable[Json]:
        yield self.chunk([self._choice(0, Piece())])

    def closing(self) -> Iterable[Json]:
        for index in range(len(self.tickets)):
            yield self.chunk([self._choice(index, Piece(), last=True)])
        if self._include_usage:
            yield {**self.chunk([]), "usage": self._usage()}

    def chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.chunk_object, choices) | ({"usage": None} if self._include_usage else {})

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        name = self.ticket.target.name
        return {"id": self._id, "object": kind, "created": self.created, "model": name, "choices": choices}

    def _choice(self, index: int, piece: Piece, *, last: bool = False) -> Json:
        ticket = self.tickets[index]
        logprobs = self.logprobs(index, piece) if ticket.started and "logprobs" in self.generation.options else None
        reason = ticket.reply.finish_reason if last else None
        return {"index": index, **self.content(piece), "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        """A prompt counts once, however many replies it has."""
        prompts = [ticket.reply.stats for ticket in self.tickets[:: self.generation.choices]]
        read = sum(stats.prompt_tokens for stats in prompts)
        written = sum(ticket.reply.stats.reply_tokens for ticket in self.tickets)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
        }
