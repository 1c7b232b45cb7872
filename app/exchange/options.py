"""The options of a generation, and where their defaults come from."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, cast

from mlx_run.errors import InputError
from mlx_run.progress import Progress, silent

if TYPE_CHECKING:
    from mlx_run.quant.files.checkpoint import Checkpoint

MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64


@dataclass(frozen=True)
class Options:
    """These defaults stand where the model has none of its own."""

    max_tokens: int | None = None
    temperature: float = 0.7
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    logprobs: int | None = None
    schema: dict[str, Any] | None = None
    draft: bool = True
    ignore_eos: bool = False
    progress: Progress = silent

    def merged(self, **options: Any) -> "Options":
        """With every option that is not None checked and applied."""
        if unknown := options.keys() - _RULES.keys():
            raise InputError(f"There is no option {min(unknown)!r}; the options are {', '.join(_RULES)}.")
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = (given["stop"],)
        for name, value in given.items():
            is_valid, expected = _RULES[name]
            if not is_valid(value):
                raise InputError(f"{name} must be {expected}, not {value!r:.60}.")
        return replace(self, **given)


def checked_context(asked: int | None, trained: int, name: str) -> int:
    if asked is None or asked == 0:
        return trained
    if type(asked) is not int or not 2 <= asked <= trained:
        raise InputError(f"{name} takes a context of 2 to {trained} tokens, not {asked!r}; ask for one in that range.")
    return asked


def _whole(least: float = -math.inf, most: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most


def _number(least: float = -1e6, most: float = 1e6) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, Real) and not isinstance(value, bool) and least <= cast(float, value) <= most


def _is_stop_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) <= MAX_STOP_STRINGS
    return is_list and all(isinstance(each, str) and each for each in value)


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_whole(0), value)) and all(map(_number(), value.values()))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_tokens": (_whole(0), "a whole number, 0 or more"),
    "temperature": (_number(), "a finite number, where 0 or less is greedy"),
    "top_k": (_whole(), "a whole number, where 0 turns it off"),
    "top_p": (_number(0, 1), "from 0 to 1"),
    "min_p": (_number(0, 1), "from 0 to 1"),
    "repetition_penalty": (_number(0.01, 100), "from 0.01 to 100, where 1 turns it off"),
    "presence_penalty": (_number(-100, 100), "from -100 to 100"),
    "frequency_penalty": (_number(-100, 100), "from -100 to 100"),
    "logit_bias": (_is_bias, "a mapping from token ids to finite numbers"),
    "seed": (_whole(), "a whole number"),
    "stop": (_is_stop_list, f"at most {MAX_STOP_STRINGS} strings, none of them empty"),
    "logprobs": (_whole(0, MAX_LOGPROBS), f"a whole number from 0 to {MAX_LOGPROBS}"),
    "schema": (lambda value: isinstance(value, dict), "a JSON schema, as a dict"),
    "draft": (lambda value: isinstance(value, bool), "True or False"),
    "ignore_eos": (lambda value: isinstance(value, bool), "True or False"),
    "progress": (callable, "a function"),
}

# Options that a model may set, with their names under GGUF's `general.sampling`.
_MODEL_OPTIONS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def model_defaults(checkpoint: "Checkpoint") -> Options:
    """What the model's maker recommends. A limit on length is not taken over: a reply runs to its end."""
    from mlx_run.quant.files.checkpoint import read_json

    if checkpoint.is_gguf:
        stated = {name: checkpoint.metadata.get(f"general.sampling.{key}") for name, key in _MODEL_OPTIONS.items()}
    else:
        file = checkpoint.path / "generation_config.json"
        stated = read_json(file) if file.exists() else {}
        # As in transformers, a file that asks for no sampling means greedy.
        samples = stated.get("do_sample", "temperature" in stated or not file.exists())
        stated |= {} if samples else {"temperature": 0}
    options = Options()
    for name in _MODEL_OPTIONS:
        with suppress(InputError):  # a recommendation that makes no sense is no reason to refuse the model
            options = options.merged(**{name: stated.get(name)})
    return options
