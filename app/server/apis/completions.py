"""OpenAI's /v1/completions."""

from collections import Counter
from dataclasses import replace
from typing import Annotated, Any

from pydantic import PlainValidator

from mlx_run.app.exchange.reply import Logprob, Piece
from mlx_run.app.server.apis.answer import Answer
from mlx_run.app.server.apis.fields import UNSUPPORTED, Alternatives, Json
from mlx_run.app.server.apis.generation import Completion, Generation, Infill
from mlx_run.app.server.apis.logprobs import token_logprobs
from mlx_run.app.server.apis.openai import MAX_CHOICES, OpenAIAnswer, OpenAIRequest
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.worker import Worker

UNSCORED = 1.0
"""Stands for the log-probability of a text's first token, which nothing predicts."""


def _is_prompt(prompt: Any) -> bool:
    return isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt))


def _prompts(given: Any) -> Any:
    if _is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(_is_prompt, given)):
        return given
    raise ValueError("it must be a text or a list of token ids, or a list of those.")


class CompletionRequest(OpenAIRequest):
    prompt: Annotated[list[str | list[int]], PlainValidator(_prompts)]
    suffix: str = ""
    echo: bool = False
    best_of: int = 1
    logprobs: Alternatives | None = None

    def answer(self, worker: Worker) -> Answer:
        if self.best_of > self.n:
            raise ParameterError("best_of", UNSUPPORTED)
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ParameterError("prompt", f"a request gets {MAX_CHOICES} replies at most. Send fewer prompts.")
        if self.suffix and (self.echo or not all(isinstance(prompt, str) for prompt in self.prompt)):
            raise ParameterError("suffix", "it needs a prompt that is text, and no `echo`.")
        return CompletionAnswer(worker, self)


class CompletionAnswer(OpenAIAnswer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, worker: Worker, request: CompletionRequest) -> None:
        suffix, scored = request.suffix, request.logprobs if request.echo else None
        tasks = [Infill(str(prompt), suffix) if suffix else Completion(prompt) for prompt in request.prompt]
        options = request.options(logprobs=request.logprobs, prompt_logprobs=scored, schema=request.json_schema)
        generation = Generation(request.model, tasks, options, request.stream, request.n)
        super().__init__(worker, generation, request.stream_options)
        self._unechoed = dict(enumerate(prompt for prompt in request.prompt for _ in range(request.n) if request.echo))
        self._offsets: Counter[int] = Counter()

    def admitted(self, index: int, piece: Piece) -> Piece:
        if (prompt := self._unechoed.pop(index, None)) is None:
            return piece
        tokenizer, scores = self.tickets[index].tokenizer, self.tickets[index].reply.prompt_logprobs
        if "prompt_logprobs" in self.generation.options:
            first = (tokenizer.encode_prompt(prompt) if isinstance(prompt, str) else prompt)[0]
            is_added = isinstance(prompt, str) and first in tokenizer.control_ids
            is_added = is_added and not str(prompt).startswith(tokenizer.decode([first]))
            scores = scores if is_added else [Logprob(first, UNSCORED), *scores]
        text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
        return replace(piece, text=text + piece.text, logprobs=(*scores, *piece.logprobs))

    def content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def logprobs(self, index: int, piece: Piece) -> Json:
        entries = token_logprobs(self.tickets[index].tokenizer, piece.logprobs)
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # those that begin a character
        tables = [{top["token"]: top["logprob"] for top in (*entry["top_logprobs"], entry)} for entry in entries]
        scores = [entry["logprob"] for entry in entries]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [None if score == UNSCORED else score for score in scores],
            "top_logprobs": [None if score == UNSCORED else top for score, top in zip(scores, tables, strict=True)],
            "text_offset": offsets,
        }
