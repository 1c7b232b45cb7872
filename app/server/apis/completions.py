"""OpenAI's /v1/completions."""

from typing import Annotated, Any

from pydantic import PlainValidator

from mlx_run.app.exchange.reply import Piece
from mlx_run.app.server.apis.answer import Answer, Json
from mlx_run.app.server.apis.generation import Completion, Generation, Infill
from mlx_run.app.server.apis.logprobs import token_logprobs
from mlx_run.app.server.apis.openai import Alternatives, OpenAIAnswer, OpenAIRequest
from mlx_run.app.server.web.errors import ParameterError
from mlx_run.app.server.work.worker import Worker


def _one_prompt(prompt: Any) -> str | list[int]:
    match prompt:
        case [str() | list() as only]:
            prompt = only
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        return prompt
    raise ValueError("it must be one text or one list of token ids. Send each prompt as a request of its own.")


class CompletionRequest(OpenAIRequest):
    harmless = {"n": (1,), "best_of": (1,), "echo": (False,)}
    ignored = ("user", "cache_prompt")

    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]
    suffix: str = ""
    logprobs: Alternatives | None = None

    def answer(self, worker: Worker) -> Answer:
        task: Completion | Infill = Completion(self.prompt)
        if self.suffix:
            if not isinstance(self.prompt, str):
                raise ParameterError("suffix", "it needs a prompt that is text.")
            task = Infill(self.prompt, self.suffix)
        options = self.options(max_tokens=self.max_tokens, logprobs=self.logprobs)
        return CompletionAnswer(worker, Generation(self.model, task, options, self.stream), self.stream_options)


class CompletionAnswer(OpenAIAnswer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    _offset = 0

    def content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def logprobs(self, piece: Piece) -> Json:
        entries = token_logprobs(self.job.tokenizer, piece.logprobs)
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # bytes that begin a character
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in (*e["top_logprobs"], e)} for e in entries],
            "text_offset": offsets,
        }
