"""llama.cpp's /infill."""

import re
from collections.abc import Iterable
from dataclasses import replace

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer
from mlx_run.app.server.apis.fields import Alternatives, ApiRequest, Echoed, Json
from mlx_run.app.server.apis.generation import Generation, Infill
from mlx_run.app.server.apis.logprobs import token_logprobs
from mlx_run.app.server.work.worker import Worker

LINE_START = re.compile(r"\n([ \t]*)(?=[^ \t])")


class Snippet(Echoed):
    text: str


class InfillRequest(ApiRequest):
    input_prefix: str
    input_suffix: str
    input_extra: list[Snippet] = []
    prompt: str = ""
    """The line so far, which continues the prefix."""
    n_indent: int = 0
    """The reply ends at a later line that is indented less."""
    t_max_predict_ms: float = 0
    """So long after its first token, the reply ends with its line."""
    n_probs: Alternatives = 0
    json_schema: Json | None = None
    return_tokens: bool = False
    response_fields: list[str] = []

    def answer(self, worker: Worker) -> Answer:
        return InfillAnswer(worker, self)


class InfillAnswer(Answer):
    def __init__(self, worker: Worker, request: InfillRequest) -> None:
        snippets = [snippet.text for snippet in request.input_extra]
        self._task = Infill(request.input_prefix + request.prompt, request.input_suffix, snippets)
        options = request.options(logprobs=request.n_probs or None, schema=request.json_schema)
        super().__init__(worker, Generation(request.model, [self._task], options, request.stream))
        self.is_live = True
        self._request = request
        self._last_line = ""
        """With the line break before it, if it is not the first."""
        self._is_cut = False

    def admitted(self, index: int, piece: Piece) -> Piece:
        if self._is_cut:
            return Piece()
        known, text = len(self._last_line), self._last_line + piece.text
        ends = [line.end() for line in LINE_START.finditer(text) if len(line[1]) < self._request.n_indent]
        if 0 < self._request.t_max_predict_ms < self.ticket.reply.stats.decode_seconds * 1000 and "\n" in piece.text:
            ends.append(text.index("\n", known) + 1)
        if ends:
            self._is_cut = True
            self.ticket.cancel()
            return replace(piece, text=text[known : min(ends)])
        self._last_line = text[max(text.rfind("\n"), 0) :]
        return piece

    def whole(self, pieces: list[Piece]) -> Json:
        reply, stats = self.ticket.reply, self.ticket.reply.stats
        is_limited = self._is_cut or reply.finish_reason == "length"
        word = "" if is_limited else reply.stop_string or ""
        read = stats.prompt_tokens - stats.cached_tokens
        answer: Json = self._part(pieces[0]) | {
            "stop": True,
            "stop_type": "limit" if is_limited else "word" if word else "eos",
            "stopping_word": word,
            "model": self.ticket.target.name,
            "truncated": self._task.truncated,
            "tokens_cached": stats.cached_tokens,
            "timings": {"cache_n": stats.cached_tokens}
            | _timing("prompt", read, stats.first_token_seconds, stats.prefill_rate)
            | _timing("predicted", stats.reply_tokens, stats.decode_seconds, stats.decode_rate),
        }
        if not (wanted := self._request.response_fields):
            return answer
        by_path = answer | {f"timings/{name}": value for name, value in answer["timings"].items()}
        return {path: by_path[path] for path in wanted if path in by_path}

    def delta(self, index: int, piece: Piece) -> Iterable[Json]:
        if piece.tokens or piece.text:
            yield self._part(piece)

    def heartbeat(self) -> Iterable[Json]:
        yield self._part(Piece())

    def closing(self) -> Iterable[Json]:
        yield self.whole([Piece()])

    def _part(self, piece: Piece) -> Json:
        part: Json = {
            "index": 0,
            "content": piece.text,
            "tokens": piece.tokens if self._request.return_tokens or self._request.stream else [],
            "stop": False,
            "tokens_predicted": self.ticket.reply.stats.reply_tokens,
            "tokens_evaluated": self.ticket.reply.stats.prompt_tokens,
        }
        if piece.logprobs:
            part["completion_probabilities"] = token_logprobs(self.ticket.tokenizer, piece.logprobs)
        return part


def _timing(stage: str, count: int, seconds: float, rate: float) -> Json:
    figures = {"n": count, "ms": seconds * 1000, "per_token_ms": 1000 / rate if rate else 0.0, "per_second": rate}
    return {f"{stage}_{name}": value for name, value in figures.items()}
