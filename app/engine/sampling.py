"""From logits to tokens, for all the replies of a pass at once.

On a GPU it stays on the device, so that the next pass can start before the host has seen the tokens. Logits that are
already computed go through the same steps in NumPy, which answers many times sooner than MLX's CPU stream.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.app.exchange.options import Options
from mlx_run.app.exchange.reply import Logprob
from mlx_run.archs.ops.elementwise import fused
from mlx_run.archs.ops.plain import Ops
from mlx_run.errors import InputError

# Below this, dividing by the temperature could overflow, and the result is the greedy one anyway.
GREEDY_BELOW = 1e-5

Array = Any
"""MLX's or NumPy's."""
Mask = NDArray[np.bool_] | None


class Filters(NamedTuple):
    """Replies that agree in these are sampled together."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Sampler:
    """What sampling remembers of one reply."""

    def __init__(self, options: Options, prompt: Sequence[int], vocab_size: int) -> None:
        self.options, self.vocab_size, self.filters, self.place = options, vocab_size, Filters(), 0
        if options.temperature >= GREEDY_BELOW:
            top_k = int(options.top_k) if 0 < options.top_k < vocab_size else 0
            self.filters = Filters(float(options.temperature), top_k, float(options.top_p), float(options.min_p))
        self._random = random.Random(None if options.seed is None else int(options.seed))
        self._keys: list[tuple[int, int]] = []
        bias = options.logit_bias or {}
        if max(bias, default=0) >= vocab_size:
            raise InputError(f"logit_bias names token {max(bias)}, but the last is {vocab_size - 1}.")
        self.adjusts = bool(
            bias or options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
        )
        if self.adjusts:
            self._bias, self._uses = np.zeros((2, vocab_size), np.float32)
            self._bias[list(bias)] = list(bias.values())
            self._last_places = np.full(vocab_size, -np.inf, np.float32)  # the prompt's places are negative
            np.maximum.at(self._last_places, np.array(prompt), np.arange(-len(prompt), 0, dtype=np.float32))
            self._touched = self._bias != 0
            self._touched[prompt] |= options.repetition_penalty != 1

    def record(self, token: int) -> None:
        """A token has joined the reply."""
        if self.adjusts:
            self._uses[token] += 1
            self._last_places[token], self._touched[token] = self.place, True
        self.place += 1

    def keys(self, places: range) -> list[tuple[int, int]]:
        while len(self._keys) < places.stop:
            self._keys.append((self._random.getrandbits(32), self._random.getrandbits(32)))
        return self._keys[places.start : places.stop]

    def adjust(self, xp: Any, logits: Array, ahead: Sequence[int]) -> Array:
        """The repetition penalty counts the prompt too, as in transformers; OpenAI's two count only the reply."""
        options, rows, touched = self.options, len(logits), self._touched.copy()
        touched[list(ahead)] = True
        if not (ids := np.flatnonzero(touched)).size:
            return logits
        places = self.place + np.arange(len(ahead) + 1, dtype=np.float32)[:, None]
        hits = np.array([-1, *ahead])[:, None] == ids
        uses = self._uses[ids] + hits.cumsum(axis=0, dtype=np.float32)
        last_places = np.maximum(self._last_places[ids], np.maximum.accumulate(np.where(hits, places - 1, -np.inf)))
        repeats = places - last_places <= (options.repetition_window if options.repetition_window >= 0 else 2**31)
        lowering = (uses > 0) * options.presence_penalty + uses * options.frequency_penalty - self._bias[ids]
        divisors, amounts = (
            xp.asarray(each[-rows:].astype(np.float32))
            for each in (np.where(repeats, options.repetition_penalty, 1), lowering)
        )
        adjusted, columns = xp.array(logits), xp.asarray(ids)
        old = logits[:, columns]
        adjusted[:, columns] = xp.where(old > 0, old / divisors, old * divisors) - amounts
        return adjusted


class Rows(NamedTuple):
    """One reply's rows of logits. The last follows all the tokens `ahead` of the reply, and each earlier one fewer."""

    sampler: Sampler
    allowed: Sequence[Mask]
    """For each row."""
    ahead: Sequence[int] = ()

    @property
    def places(self) -> range:
        end = self.sampler.place + len(self.ahead) + 1
        return range(end - len(self.allowed), end)


@dataclass(frozen=True, eq=False)
class Picks:
    """One token for each row of logits. None of it need have been computed yet."""

    tokens: Array
    peaks: Array
    """Each row's largest logit, which is not finite if the pass went wrong."""
    logprobs: tuple[Array, ...] = ()

    @property
    def arrays(self) -> list[Array]:
        return [self.tokens, self.peaks, *self.logprobs]

    def logprob(self, row: int, token: int, alternatives: int | None) -> tuple[Logprob, ...]:
        if alternatives is None:
            return ()
        own, *top = (np.asarray(array)[row].tolist() for array in self.logprobs)
        return (Logprob(token, own[0], tuple(zip(*top, strict=True))[:alternatives]),)


def pick(ops: Ops, logits: mx.array, replies: Sequence[Rows]) -> Picks:
    """Penalties and bias apply first, then the temperature, top-k, top-p and min-p."""
    xp = _module(ops)
    with np.errstate(all="ignore"):
        tokens = _joined(xp, [_winners(xp, *race) for race in _races(ops, logits, replies)])
    counts = [count for each in replies if (count := each.sampler.options.logprobs) is not None]
    return scored(ops, logits, tokens, max(counts, default=None))


def guess(ops: Ops, logits: mx.array, replies: Sequence[Rows]) -> list[tuple[int, float]]:
    """As `pick`, at once: each token, and how clearly it won, from 0 to 1."""
    xp, parts = _module(ops), []
    with np.errstate(all="ignore"):
        for scores, ids in _races(ops, logits, replies):
            parts.append((_winners(xp, scores, ids), 1 / xp.exp(scores - scores.max(axis=-1, keepdims=True)).sum(-1)))
    mx.eval(parts)
    return [pair for tokens, shares in parts for pair in zip(tokens.tolist(), shares.tolist(), strict=True)]


def scored(ops: Ops, logits: mx.array, tokens: Array, alternatives: int | None) -> Picks:
    """The given tokens, with their log-probabilities and so many alternatives unless that is None."""
    xp = _module(ops)
    rows, tokens = xp.asarray(logits), xp.asarray(tokens)
    peaks = rows.max(axis=-1)
    if alternatives is None:
        return Picks(tokens, peaks)
    with np.errstate(all="ignore"):
        total = peaks[:, None] + xp.log(xp.exp(rows - peaks[:, None]).sum(axis=-1, keepdims=True))
        logprobs: tuple[Array, ...] = (xp.take_along_axis(rows, tokens[:, None], axis=-1) - total,)
        if alternatives:
            best, ids = map(xp.asarray, ops.largest(logits, min(int(alternatives), rows.shape[-1])))
            logprobs += (ids, best - total)
    return Picks(tokens, peaks, logprobs)


def _module(ops: Ops) -> Any:
    return mx if ops.lazy else np


def _joined(xp: Any, parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else xp.concatenate(parts)


def _winners(xp: Any, scores: Array, ids: Array | None) -> Array:
    if ids is None:
        return scores.argmax(axis=-1)
    return xp.take_along_axis(ids, scores.argmax(axis=-1, keepdims=True), axis=-1).squeeze(-1)


def _races(ops: Ops, logits: mx.array, replies: Sequence[Rows]) -> list[tuple[Array, Array | None]]:
    """For each run of replies with the same filters: scores of which the highest wins, and their ids unless in order.

    A score is a logit plus Gumbel noise, which draws from the softmax exactly. The noise belongs to the seed, the place
    in the reply and the token. So batching and drafts change no draw, and a draft that uses it mostly draws the same.
    """
    xp, races, end = _module(ops), [], 0
    adjusted = _adjusted(xp, xp.asarray(logits), replies)
    for filters, group in groupby(replies, lambda each: each.sampler.filters):
        members = list(group)
        start, end = end, end + sum(len(each.allowed) for each in members)
        scores, ids = adjusted if len(members) == len(replies) else adjusted[start:end], None
        if filters.temperature:
            if filters.top_k or filters.top_p < 1:
                scores, ids = map(xp.asarray, ops.largest(mx.asarray(scores), filters.top_k or scores.shape[-1]))
            scores = _filtered(xp, scores, filters)
            if not ops.lazy and not filters.top_k:  # few are left, and the host can skip the rest
                is_left = (scores > -np.inf).any(axis=0)
                is_left[0] = True  # logits that are not finite leave none
                ids = np.tile(np.arange(len(is_left), dtype=np.uint32), (len(scores), 1)) if ids is None else ids
                scores, ids = scores[:, is_left], ids[:, is_left]
            keys = np.array([key for each in members for key in each.sampler.keys(each.places)], np.uint32)
            tokens = xp.arange(scores.shape[-1], dtype=xp.uint32) if ids is None else ids
            noise = (_fused_gumbel if ops.lazy else _gumbel)(tokens, xp.asarray(keys[:, :1]), xp.asarray(keys[:, 1:]))
            scores = scores + noise
        races.append((scores, ids))
    return races


def _adjusted(xp: Any, logits: Array, replies: Sequence[Rows]) -> Array:
    if not any(each.sampler.adjusts or any(mask is not None for mask in each.allowed) for each in replies):
        return logits
    parts, end = [], 0
    for sampler, allowed, ahead in replies:
        end += len(allowed)
        own = logits[end - len(allowed) : end]
        if sampler.adjusts:
            own = sampler.adjust(xp, own, ahead)
        if any(mask is not None for mask in allowed):
            masks = [np.ones(own.shape[-1], bool) if mask is None else mask for mask in allowed]
            own = xp.where(xp.asarray(np.stack(masks)), own, -xp.inf)
        parts.append(own)
    return _joined(xp, parts)


def _filtered(xp: Any, logits: Array, filters: Filters) -> Array:
    """For top-p, the logits are in falling order."""
    scaled = (logits - logits.max(axis=-1, keepdims=True)) / filters.temperature
    if filters.top_p < 1:
        running = xp.cumsum(odds := xp.exp(scaled), axis=-1)
        scaled = xp.where(running - odds <= filters.top_p * running[:, -1:], scaled, -xp.inf)
    return xp.where(scaled >= float(np.log(filters.min_p)), scaled, -xp.inf) if filters.min_p else scaled


def _gumbel(ids: Array, first_key: Array, second_key: Array) -> Array:
    """By two rounds of an integer hash."""
    xp: Any = np if isinstance(ids, np.ndarray) else mx
    for key in (first_key, second_key):
        ids = ids ^ key
        ids = (ids ^ (ids >> 16)) * 0x21F0AAAD
        ids = (ids ^ (ids >> 15)) * 0x735A2D97
        ids = ids ^ (ids >> 15)
    # Rare tokens win by the smallest of these, where float32 is finest. The largest must not round to 1.
    uniform = (xp.minimum(ids.astype(xp.float32), 4294967040.0) + 0.5) / 4294967296.0
    # Not log1p: fused, it calls Metal's fast log, which near 1 may be off by more than its whole value.
    return -xp.log(xp.where(uniform < 2**-10, uniform * (1 + uniform / 2), -xp.log(1 - uniform)))


_fused_gumbel = fused(_gumbel)
