"""Log-probabilities in the shapes that the APIs give them."""

from collections.abc import Sequence
from typing import Any

from mlx_run.app.exchange.reply import Logprob
from mlx_run.app.text.tokenizer import Tokenizer

LEAST = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


def token_logprobs(tokenizer: Tokenizer, logprobs: Sequence[Logprob]) -> list[dict[str, Any]]:
    """The shape of OpenAI's chats, with llama.cpp's `id`."""

    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = tokenizer.token_bytes(token)
        # Escaping keeps different parts of characters different, as the keys of a completion's table must be.
        text = data.decode(errors="backslashreplace")
        return {"id": token, "token": text, "logprob": max(logprob, LEAST), "bytes": list(data)}

    return [{**entry(each.token, each.logprob), "top_logprobs": [entry(*top) for top in each.top]} for each in logprobs]
