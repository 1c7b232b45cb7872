"""From settings to rotary frequencies: plain, linear, proportional, Llama 3's, YaRN and LongRoPE."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from mlx_run.archs.layers.rope import Rope
from mlx_run.archs.load.settings import RotaryConfig
from mlx_run.archs.load.values import Values
from mlx_run.errors import ModelFileError, UnsupportedError


def make_rope(config: RotaryConfig, position_scale: float = 1.0) -> Rope:
    plain = position_scale * config.rope_theta ** (-np.arange(0, config.rotary_size, 2) / config.rotary_size)
    try:
        with np.errstate(all="ignore"):
            rope = _scaled(plain, scaling := config.rope_scaling or {}, config)
            if beta := float(scaling.get("llama_4_scaling_beta") or 0):
                rope = replace(rope, query_growth=(beta, _original_context(scaling, config)))
        if not (np.isfinite(rope.frequencies).all() and np.isfinite(rope.magnitudes).all()):
            raise ValueError("a factor is zero or not a number")
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ModelFileError(f"The model's rope scaling is not valid ({reason}); download it again.") from None
    return rope


def _scaled(plain: NDArray[np.float64], scaling: Values, config: RotaryConfig) -> Rope:
    match config.rope_type:
        case "default":
            frequencies = plain
        case "linear":
            frequencies = plain / float(scaling["factor"])
        case "llama3":
            turns = float(scaling["original_max_position_embeddings"]) * plain / (2 * math.pi)
            low, high = float(scaling["low_freq_factor"]), float(scaling["high_freq_factor"])
            kept = np.clip((turns - low) / (high - low), 0, 1)
            frequencies = plain * (kept + (1 - kept) / float(scaling["factor"]))
        case "proportional":  # the whole head's frequencies, of which only the first turn
            turning = np.arange(len(plain)) < int(float(scaling.get("partial_rotary_factor", 1)) * len(plain))
            frequencies = plain * turning / float(scaling.get("factor", 1))
        case "yarn":
            return _yarn(plain, scaling, config)
        case "longrope":
            return _longrope(plain, scaling, config)
        case other:
            raise UnsupportedError(
                f"This model needs {other!r} rope scaling, which mlx-run lacks; choose another model."
            )
    return Rope(frequencies[None], np.ones(1))


def yarn_magnitude(scaling: Values, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(float(scaling["factor"]), 1))


def _yarn(plain: NDArray[np.float64], scaling: Values, config: RotaryConfig) -> Rope:
    size, original = 2 * len(plain), _original_context(scaling, config)
    turns = (float(scaling.get("beta_fast") or 32), float(scaling.get("beta_slow") or 1))
    low, high = (size * math.log(original / (2 * math.pi * each)) / (2 * math.log(config.rope_theta)) for each in turns)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    stretched = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    magnitude = yarn_magnitude(scaling)
    if (own := scaling.get("mscale")) and (common := scaling.get("mscale_all_dim")):
        magnitude = yarn_magnitude(scaling, float(own)) / yarn_magnitude(scaling, float(common))
    frequencies = plain * (1 - stretched + stretched / float(scaling["factor"]))
    return Rope(frequencies[None], np.array([float(scaling.get("attention_factor") or magnitude)]))


def _original_context(scaling: Values, config: RotaryConfig) -> int:
    stated = scaling.get("original_max_position_embeddings") or config.original_max_position_embeddings
    return max(1, int(stated or config.max_position_embeddings))


def _longrope(plain: NDArray[np.float64], scaling: Values, config: RotaryConfig) -> Rope:
    limit = int(scaling.get("original_max_position_embeddings") or config.original_max_position_embeddings or 0)
    if limit < 2:
        raise KeyError("original_max_position_embeddings")
    factors = [np.array(scaling[f"{kind}_factor"], np.float64) for kind in ("short", "long")]
    if any(each.shape != plain.shape for each in factors):
        raise ValueError(f"it needs two lists of {len(plain)} factors")
    stretch = float(scaling.get("factor") or config.max_position_embeddings / limit)
    usual = scaling.get("attention_factor") or math.sqrt(1 + math.log(max(stretch, 1)) / math.log(limit))
    magnitudes = np.array([float(scaling.get(f"{kind}_mscale") or usual) for kind in ("short", "long")])
    differ = (factors[0] != factors[1]).any() or magnitudes[0] != magnitudes[1]
    return Rope(plain / np.stack(factors), magnitudes, limit if differ else None)
