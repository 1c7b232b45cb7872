"""llama.cpp's /infill."""

from collections.abc import Iterable
from typing import ClassVar

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, Json
from mlx_run.app.server.apis.generation import Generation, Infill
from mlx_run.app.server.apis.logprobs import token_logprobs
from mlx_run.app.server.apis.openai import Alternatives, OpenAISampling
from mlx_run.app.server.web.bodies import Body
from mlx_run.app.server.work.worker import Worker


class Snippet(Body):
    ignored = ("filename", "time")

    text: str


class InfillRequest(OpenAISampling):
    harmless: ClassVar[dict[str, tuple[object, ...]]] = {
        "n_indent": (0,),
        "n_keep": (0,),
        "t_max_predict_ms": (0, -1),
        "t_max_prompt_ms": (0, -1),
        "typical_p": (1,),
        "mirostat": (0,),
        "dry_multiplier": (0,),
        "xtc_probability": (0,),
        "dynatemp_range": (0,),
        "grammar": ("",),
        "lora": ([],),
        "logit_bias": ([],),
        "timings_per_token": (False,),
        "post_sampling_probs": (False,),
    }
    ignored = ("cache_prompt", "id_slot")

    input_prefix: str
    input_suffix: str
    input_extra: list[Snippet] = []
    prompt: str = ""
    """The line so far, which continues the prefix."""
    n_predict: int = -1
    n_probs: Alternatives = 0
    json_schema: Json | None = None
    return_tokens: bool = False

    def answer(self, worker: Worker) -> Answer:
        context = "".join(f"{snippet.text}\n\n" for snippet in self.input_extra)
        task = Infill(context + self.input_prefix + self.prompt, self.input_suffix)
        options = self.options(
            max_tokens=None if self.n_predict < 0 else self.n_predict,
            logprobs=self.n_probs or None,
            schema=self.json_schema,
        )
        return InfillAnswer(worker, Generation(self.model, task, options, self.stream), self.return_tokens)


class InfillAnswer(Answer):
    def __init__(self, worker: Worker, generation: Generation, return_tokens: bool) -> None:
        super().__init__(worker, generation)
        self._return_tokens = return_tokens or generation.stream

    def whole(self, piece: Piece) -> Json:
        reply, stats = self.job.reply, self.job.reply.stats
        return self._part(piece) | {
            "stop": True,
            "stop_type": "limit" if reply.finish_reason == "length" else "word" if reply.stop_string else "eos",
            "stopping_word": reply.stop_string or "",
            "model": self.job.model_name,
            "truncated": False,
            "tokens_cached": stats.cached_tokens,
            "timings": {
                "cache_n": stats.cached_tokens,
                "prompt_n": stats.prompt_tokens - stats.cached_tokens,
                "prompt_ms": stats.first_token_seconds * 1000,
                "prompt_per_second": stats.prefill_rate,
                "predicted_n": stats.reply_tokens,
                "predicted_ms": stats.decode_seconds * 1000,
                "predicted_per_second": stats.decode_rate,
            },
        }

    def delta(self, piece: Piece) -> Iterable[Json]:
        yield self._part(piece)

    def closing(self) -> Iterable[Json]:
        yield self.whole(Piece())

    def _part(self, piece: Piece) -> Json:
        part = {
            "index": 0,
            "content": piece.text,
            "tokens": piece.tokens if self._return_tokens else [],
            "stop": False,
            "tokens_predicted": self.job.reply.stats.reply_tokens,
            "tokens_evaluated": self.job.reply.stats.prompt_tokens,
        }
        if piece.logprobs:
            part["completion_probabilities"] = token_logprobs(self.job.tokenizer, piece.logprobs)
        return part
