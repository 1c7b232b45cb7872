"""What OpenAI's two generating endpoints share."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import Field

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, Json, new_id
from mlx_run.app.server.apis.generation import Generation, Sampling
from mlx_run.app.server.web.bodies import Body, Strings
from mlx_run.app.server.work.worker import Worker

Alternatives = Annotated[int, Field(ge=0, le=20)]
TokenKey = Annotated[int, Field(strict=False)]


class OpenAISampling(Sampling):
    """OpenAI's sampling parameters, and llama.cpp's additions to them."""

    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    logit_bias: dict[TokenKey, float] | None = None
    seed: int | None = None
    stop: Strings | None = None
    ignore_eos: bool | None = None

    def options(self, **more: Any) -> dict[str, Any]:
        return super().options(
            **self.model_dump(include={"min_p", "presence_penalty", "frequency_penalty", "logit_bias", "ignore_eos"}),
            repetition_penalty=self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty,
            seed=None if self.seed == -1 else self.seed,  # llama.cpp's "any seed"
            stop=self.stop,
            **more,
        )


class StreamOptions(Body):
    ignored = ("include_obfuscation",)

    include_usage: bool = False


class OpenAIRequest(OpenAISampling):
    max_tokens: int | None = None
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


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
    def logprobs(self, piece: Piece) -> Json: ...

    def whole(self, piece: Piece) -> Json:
        choice = self._choice(piece, self.finish_reason)
        return {**self._envelope(self.whole_object, [choice]), "usage": self._usage()}

    def delta(self, piece: Piece) -> Iterable[Json]:
        if piece.text or piece.reasoning or piece.tool_calls or piece.logprobs:
            yield self.chunk([self._choice(piece, None)])

    def closing(self) -> Iterable[Json]:
        yield self.chunk([self._choice(Piece(), self.finish_reason)])
        if self._include_usage:
            yield {**self.chunk([]), "usage": self._usage()}

    def chunk(self, choices: list[Json]) -> Json:
        return self._envelope(self.chunk_object, choices) | ({"usage": None} if self._include_usage else {})

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        name = self.job.model_name
        return {"id": self._id, "object": kind, "created": self.created, "model": name, "choices": choices}

    def _choice(self, piece: Piece, finish_reason: str | None) -> Json:
        logprobs = None if self.generation.options["logprobs"] is None else self.logprobs(piece)
        return {"index": 0, **self.content(piece), "logprobs": logprobs, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        stats = self.job.reply.stats
        return {
            "prompt_tokens": stats.prompt_tokens,
            "completion_tokens": stats.reply_tokens,
            "total_tokens": stats.prompt_tokens + stats.reply_tokens,
            "prompt_tokens_details": {"cached_tokens": stats.cached_tokens},
        }
