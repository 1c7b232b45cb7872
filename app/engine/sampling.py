"""From logits to tokens, on the device, so that the next pass can start before the host has seen them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Logprob
from mlx_run.archs.ops.plain import Ops
from mlx_run.errors import InputError

# Below this, dividing by the temperature could overflow, and the result is the greedy one anyway.
GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Picks:
    """One token for each row of logits. None of it need have been computed yet."""

    tokens: mx.array
    peaks: mx.array
    """Each row's largest logit, which is not finite if the pass went wrong."""
    logprobs: tuple[mx.array, ...] = ()

    @property
    def arrays(self) -> list[mx.array]:
        return [self.tokens, self.peaks, *self.logprobs]

    def logprob(self, row: int, token: int) -> tuple[Logprob, ...]:
        if not self.logprobs:
            return ()
        own, *top = (np.asarray(array)[row].tolist() for array in self.logprobs)
        return (Logprob(token, own[0], tuple(zip(*top, strict=True))),)


class Sampler:
    """Penalties and bias apply first, then the temperature, top-k, top-p and min-p.

    Each place in the reply has its own random number, so a seed gives the same tokens however they are batched.
    """

    def __init__(self, ops: Ops, options: Options, prompt: Sequence[int], vocab_size: int) -> None:
        self._ops, self._options = ops, options
        self._random = random.Random(None if options.seed is None else int(options.seed))
        self._draws: list[float] = []
        self._bias: NDArray[np.float32] | None = None
        if options.logit_bias:
            if max(options.logit_bias) >= vocab_size:
                raise InputError(f"logit_bias names token {max(options.logit_bias)}, but the last is {vocab_size - 1}.")
            self._bias = np.zeros(vocab_size, np.float32)
            self._bias[list(options.logit_bias)] = list(options.logit_bias.values())
        self._counts: NDArray[np.float32] | None = None
        if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
            self._counts, self._in_prompt = np.zeros(vocab_size, np.float32), np.zeros(vocab_size, bool)
            self._in_prompt[prompt] = True

    def record(self, token: int) -> None:
        """A token has joined the reply."""
        if self._counts is not None:
            self._counts[token] += 1

    def pick(self, logits: mx.array, place: int, unrecorded: mx.array | None, allowed: NDArray[Any] | None) -> Picks:
        """Row i gives the reply's token at `place + i`.

        `unrecorded` tokens (a draft, or one that is still being computed) lead up to the last row, one a row.
        """
        adjusted = self._penalise(logits, unrecorded)
        if self._bias is not None:
            adjusted = adjusted + mx.array(self._bias)
        if allowed is not None:
            adjusted = mx.where(mx.array(allowed), adjusted, -mx.inf)
        is_greedy = self._options.temperature < GREEDY_BELOW
        tokens = adjusted.argmax(axis=-1) if is_greedy else self._draw(adjusted, place)
        return Picks(tokens, logits.max(axis=-1), self._logprobs(logits, tokens))

    def _penalise(self, logits: mx.array, unrecorded: mx.array | None) -> mx.array:
        """The repetition penalty counts the prompt too, as in transformers; OpenAI's two count only the reply."""
        if self._counts is None:
            return logits
        options, counts = self._options, mx.array(self._counts)
        if unrecorded is not None:
            hits = mx.cumsum((unrecorded[:, None] == mx.arange(counts.size)).astype(mx.float32), axis=0)
            counts = counts + mx.pad(hits, [(logits.shape[0] - unrecorded.size, 0), (0, 0)])
        if (penalty := float(options.repetition_penalty)) != 1:
            lowered = mx.where(logits > 0, logits / penalty, logits * penalty)
            logits = mx.where((counts > 0) | mx.array(self._in_prompt), lowered, logits)
        if options.presence_penalty or options.frequency_penalty:
            logits = logits - (counts > 0) * float(options.presence_penalty) - counts * float(options.frequency_penalty)
        return logits

    def _draw(self, logits: mx.array, place: int) -> mx.array:
        options, (rows, vocab_size), ids = self._options, logits.shape, None
        candidates = int(options.top_k) if 0 < options.top_k < vocab_size else vocab_size
        if candidates < vocab_size or options.top_p < 1:
            logits, ids = self._ops.largest(logits, candidates)
        odds = mx.exp((logits - logits.max(axis=-1, keepdims=True)) / float(options.temperature))
        if options.top_p < 1:
            likelier = mx.cumsum(odds, axis=-1, inclusive=False)
            odds = mx.where(likelier <= float(options.top_p) * odds.sum(axis=-1, keepdims=True), odds, 0)
        if options.min_p:
            odds = mx.where(odds >= float(options.min_p), odds, 0)
        while len(self._draws) < place + rows:
            self._draws.append(self._random.random() * (1 - 1e-5))  # rounding must not carry it past the total
        running, draws = mx.cumsum(odds, axis=-1), mx.array(self._draws[place : place + rows])[:, None]
        chosen = ((running > draws * running[:, -1:]) & (odds > 0)).argmax(axis=-1, keepdims=True)
        return (chosen if ids is None else mx.take_along_axis(ids, chosen, axis=-1)).squeeze(-1)

    def _logprobs(self, logits: mx.array, tokens: mx.array) -> tuple[mx.array, ...]:
        if (count := self._options.logprobs) is None:
            return ()
        total = mx.logsumexp(logits, axis=-1, keepdims=True)
        own = mx.take_along_axis(logits, tokens[:, None], axis=-1) - total
        if not count:
            return (own,)
        best, ids = self._ops.largest(logits, min(int(count), logits.shape[-1]))
        return own, ids, best - total
