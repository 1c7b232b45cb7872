"""Perplexity by the method of llama.cpp's llama-perplexity, so that the two figures can be compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlx_run.app.api.model import Model
from mlx_run.errors import InputError, NumericalError
from mlx_run.progress import Progress, silent

SHORTEST_CHUNK = 8


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    chunks: int
    chunk_size: int
    scored_tokens: int


def measure(
    model: Model, text: str, *, chunk_size: int = 512, chunks: int | None = None, progress: Progress = silent
) -> Perplexity:
    """Cut the text's tokens into chunks, run each afresh, and score its second half. A shorter rest is dropped."""
    if chunk_size < SHORTEST_CHUNK:
        raise InputError(f"A chunk needs at least {SHORTEST_CHUNK} tokens, not {chunk_size}; raise --ctx-size.")
    bos = model.tokenizer.encode_prompt("")
    ids = bos + model.tokenizer.encode(text.removesuffix("\n"))
    count = min(len(ids) // chunk_size, chunks or len(ids))
    if not count:
        raise InputError(
            f"The text has {len(ids)} tokens, and a chunk needs {chunk_size}; give a longer text, or lower --ctx-size."
        )
    parts = []
    for index in range(count):
        progress("Scoring", index, count)
        parts.append(_surprisals(model, bos + ids[index * chunk_size + len(bos) : (index + 1) * chunk_size]))
    progress("Scoring", count, count)
    surprisals = np.concatenate(parts)
    with np.errstate(all="ignore"):
        perplexity = float(np.exp(surprisals.mean()))
    if not math.isfinite(perplexity):
        raise NumericalError(f"{model.name} gave logits that are not finite; try --dtype float32, or another file.")
    error = perplexity * float(surprisals.std()) / math.sqrt(len(surprisals) - 1)
    return Perplexity(perplexity, error, count, chunk_size, len(surprisals))


def _surprisals(model: Model, ids: Sequence[int]) -> NDArray[np.float64]:
    """Of each token after the middle one, in nats."""
    first = len(ids) // 2
    targets, parts = np.array(ids[first + 1 :]), []
    for chunk in model.logit_chunks(ids, first):
        logits = np.asarray(chunk)[: len(targets)]  # the last row predicts past the chunk
        chosen, targets = logits[np.arange(len(logits)), targets[: len(logits)]], targets[len(logits) :]
        best = logits.max(axis=-1)
        with np.errstate(all="ignore"):
            shares = logits - best[:, None]
            parts.append(np.log(np.exp(shares, out=shares).sum(axis=-1, dtype=np.float64)) + best - chosen)
    return np.concatenate(parts)
