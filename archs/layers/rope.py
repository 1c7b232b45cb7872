"""Rotary positions: plain, linear, Llama 3's and LongRoPE."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from mlx_run.archs.load.settings import RotaryConfig, Values
from mlx_run.archs.ops.specs import Rotation
from mlx_run.errors import ModelFileError, UnsupportedError


@dataclass(frozen=True, eq=False)
class Rope:
    """A sequence longer than `limit` is in regime 1, at all its positions; any other is in regime 0."""

    frequencies: NDArray[np.float64]
    """[regimes, pairs]"""
    magnitudes: NDArray[np.float64]
    limit: int | None = None

    def regime(self, length: int) -> int:
        return int(self.limit is not None and length > self.limit)

    def waves(self, positions: NDArray[Any], regimes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Cosines and sines [tokens, pairs], in float64: a float32 angle is off by 0.01 at position 100,000."""
        angles, magnitudes = positions[:, None] * self.frequencies[regimes], self.magnitudes[regimes, None]
        return np.cos(angles) * magnitudes, np.sin(angles) * magnitudes


@dataclass(frozen=True)
class Pairing:
    """Where a head's rotating pairs lie: from `first` on, as neighbours or half the rotated width apart."""

    head_size: int
    pairs: int
    first: int = 0
    interleaved: bool = False

    @property
    def _members(self) -> tuple[slice, slice]:
        first, end = self.first, self.first + 2 * self.pairs
        if self.interleaved:
            return slice(first, end, 2), slice(first + 1, end, 2)
        return slice(first, first + self.pairs), slice(first + self.pairs, end)

    @cached_property
    def _partners(self) -> mx.array:
        (left, right), places = self._members, np.arange(self.head_size, dtype=np.uint32)
        places[left], places[right] = places[right].copy(), places[left].copy()
        return mx.array(places)

    def rotation(self, cosines: NDArray[Any], sines: NDArray[Any]) -> Rotation:
        (left, right), shape = self._members, (len(cosines), self.head_size)
        cos, sin = np.ones(shape, np.float32), np.zeros(shape, np.float32)
        cos[:, left] = cos[:, right] = cosines
        sin[:, left], sin[:, right] = -sines, sines
        return Rotation(mx.array(cos), mx.array(sin), self._partners)


def make_rope(config: RotaryConfig, position_scale: float = 1.0) -> Rope:
    plain = position_scale * config.rope_theta ** (-np.arange(0, config.rotary_size, 2) / config.rotary_size)
    try:
        with np.errstate(all="ignore"):
            rope = _scaled(plain, config.rope_scaling or {}, config)
        if not (np.isfinite(rope.frequencies).all() and np.isfinite(rope.magnitudes).all()):
            raise ValueError("a factor is zero or not a number")
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(f"The model's rope scaling is not valid ({reason}); download it again.") from None
    return rope


def scaling_type(scaling: Values, unstated: str = "default") -> str:
    name = scaling.get("rope_type") or scaling.get("type") or unstated
    return "longrope" if name == "su" else name


def _scaled(plain: NDArray[np.float64], scaling: Values, config: RotaryConfig) -> Rope:
    match scaling_type(scaling):
        case "default":
            frequencies = plain
        case "linear":
            frequencies = plain / float(scaling["factor"])
        case "llama3":
            turns = float(scaling["original_max_position_embeddings"]) * plain / (2 * math.pi)
            low, high = float(scaling["low_freq_factor"]), float(scaling["high_freq_factor"])
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = plain * (kept + (1 - kept) / float(scaling["factor"]))
        case "longrope":
            return _longrope(plain, scaling, config)
        case other:
            name = "YaRN" if other == "yarn" else repr(other)
            raise UnsupportedError(f"This model needs {name} rope scaling, which mlx-run lacks; choose another model.")
    return Rope(frequencies[None], np.ones(1))


def _longrope(plain: NDArray[np.float64], scaling: Values, config: RotaryConfig) -> Rope:
    limit = int(scaling.get("original_max_position_embeddings") or config.original_max_position_embeddings or 0)
    if limit < 2:
        raise KeyError("original_max_position_embeddings")
    factors = [np.array(scaling[f"{regime}_factor"], np.float64) for regime in ("short", "long")]
    if any(each.shape != plain.shape for each in factors):
        raise ValueError(f"it needs two lists of {len(plain)} factors")
    stretch = float(scaling.get("factor") or config.max_position_embeddings / limit)
    usual = scaling.get("attention_factor") or math.sqrt(1 + math.log(max(stretch, 1)) / math.log(limit))
    magnitudes = np.array([float(scaling.get(f"{regime}_mscale") or usual) for regime in ("short", "long")])
    differ = (factors[0] != factors[1]).any() or magnitudes[0] != magnitudes[1]
    return Rope(plain / np.stack(factors), magnitudes, limit if differ else None)
