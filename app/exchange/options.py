"""The options of a generation: one table, from which Python, the command line, the chats and the HTTP APIs read."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Annotated, Any, cast, get_args

from mlx_run.errors import InputError
from mlx_run.progress import Progress, silent

if TYPE_CHECKING:
    from mlx_run.quant.files.checkpoint import Checkpoint

MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64


@dataclass(frozen=True)
class Values:
    """What an option takes."""

    kind: Any
    accepts: Callable[[Any], bool]
    described: str


def _whole(described: str, least: float = -math.inf, most: float = math.inf) -> Values:
    return Values(int, lambda value: _is_number(value, least, most) and isinstance(value, Integral), described)


def _real(described: str, least: float = -1e6, most: float = 1e6) -> Values:
    return Values(float, lambda value: _is_number(value, least, most), described)


def _is_number(value: Any, least: float = -1e6, most: float = 1e6) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and least <= cast(float, value) <= most


def _is_stop_list(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) <= MAX_STOP_STRINGS
    return is_list and all(isinstance(each, str) and each for each in value)


def _is_bias(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_COUNT.accepts, value)) and all(map(_is_number, value.values()))


_COUNT = _whole("a whole number, 0 or more", 0)
_SHARE = _real("from 0 to 1", 0, 1)
_PENALTY = _real("from -100 to 100", -100, 100)
_ALTERNATIVES = _whole(f"a whole number from 0 to {MAX_LOGPROBS}", 0, MAX_LOGPROBS)
_SWITCH = Values(bool, lambda value: isinstance(value, bool), "True or False")


@dataclass(frozen=True)
class Option:
    """A row of the table."""

    values: Values
    help: str = ""
    """With this, it is a setting: the command line and the chats offer it."""
    aliases: tuple[str, ...] = ()
    """Its other names, mostly llama.cpp's."""
    short_flag: str = ""
    unset: int | None = None
    """Outside Python, this value asks for the default."""
    gguf_key: str = ""
    """With this, a model may set it: under this key of `general.sampling`, or its name in generation_config.json."""
    in_requests: bool = True
    """Whether every HTTP API takes it under these names. The others, each API spells in its own way."""


@dataclass(frozen=True)
class Options:
    """These defaults stand where the model has none of its own."""

    max_tokens: Annotated[
        int | None,
        Option(
            _COUNT, "Stop after N tokens. Default, or -1: no limit.", aliases=("n_predict",), short_flag="-n", unset=-1
        ),
    ] = None
    temperature: Annotated[
        float,
        Option(
            _real("a finite number, where 0 or less is greedy"),
            "0 or less is greedy.",
            aliases=("temp",),
            gguf_key="temp",
        ),
    ] = 0.7
    top_k: Annotated[
        int,
        Option(
            _whole("a whole number, where 0 turns it off"), "Keep the N likeliest tokens. 0: all.", gguf_key="top_k"
        ),
    ] = 40
    top_p: Annotated[float, Option(_SHARE, "Keep the likeliest tokens that add up to X.", gguf_key="top_p")] = 0.95
    min_p: Annotated[float, Option(_SHARE, "Drop tokens under X times the likeliest.", gguf_key="min_p")] = 0.05
    repetition_penalty: Annotated[
        float,
        Option(
            _real("from 0.01 to 100, where 1 turns it off", 0.01, 100),
            "Over 1 discourages repeats.",
            aliases=("repeat_penalty",),
            gguf_key="penalty_repeat",
        ),
    ] = 1.0
    repetition_window: Annotated[
        int,
        Option(
            _whole("a whole number, where -1 is all", -1),
            "Count only the last N tokens as repeats. -1: all.",
            aliases=("repeat_last_n",),
            gguf_key="penalty_last_n",
        ),
    ] = -1
    presence_penalty: Annotated[float, Option(_PENALTY, "Lower a token's logit by X once it has appeared.")] = 0.0
    frequency_penalty: Annotated[float, Option(_PENALTY, "Lower a token's logit by X each time it appears.")] = 0.0
    logit_bias: Annotated[
        Mapping[int, float] | None, Option(Values(dict, _is_bias, "a mapping from token ids to finite numbers"))
    ] = None
    seed: Annotated[
        int | None, Option(_whole("a whole number"), "Repeat a reply. Default, or -1: random.", unset=-1)
    ] = None
    stop: Annotated[
        Sequence[str],
        Option(
            Values(list[str], _is_stop_list, f"at most {MAX_STOP_STRINGS} strings, none of them empty"),
            "End the reply before TEXT. May be repeated.",
        ),
    ] = ()
    logprobs: Annotated[int | None, Option(_ALTERNATIVES, in_requests=False)] = None
    prompt_logprobs: Annotated[int | None, Option(_ALTERNATIVES, in_requests=False)] = None
    schema: Annotated[
        dict[str, Any] | None,
        Option(Values(dict, lambda value: isinstance(value, dict), "a JSON schema, as a dict"), in_requests=False),
    ] = None
    draft: Annotated[bool, Option(_SWITCH, "Draft tokens ahead, to check several in one pass.")] = True
    ignore_eos: Annotated[bool, Option(_SWITCH)] = False
    progress: Annotated[Progress, Option(Values(Progress, callable, "a function"), in_requests=False)] = silent

    def merged(self, **options: Any) -> "Options":
        """With every option that is not None checked and applied."""
        if unknown := options.keys() - OPTIONS.keys():
            raise InputError(f"There is no option {min(unknown)!r}; the options are {', '.join(OPTIONS)}.")
        return replace(self, **{name: _checked(name, value) for name, value in options.items() if value is not None})


OPTIONS: dict[str, Option] = {each.name: get_args(each.type)[1] for each in fields(Options)}
SETTINGS = {name: option for name, option in OPTIONS.items() if option.help}
NAMES = {spelling: name for name, option in OPTIONS.items() for spelling in (*option.aliases, name)}
"""Each option's own name, by any of its spellings. Its own comes last, and so wins."""
REQUEST_NAMES = frozenset(spelling for spelling, name in NAMES.items() if OPTIONS[name].in_requests)


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked keywords for `Model.stream` and its kin, from JSON, flags or a file. Other keys are passed over.

    The message of an error starts with the key that was given.
    """
    options = {}
    for spelling, name in NAMES.items():
        if (value := given.get(spelling)) is None or value == OPTIONS[name].unset:
            continue
        if name == "logit_bias" and isinstance(value, Mapping):  # JSON's keys are strings
            with suppress(ValueError):
                value = {int(token): amount for token, amount in value.items()}
        options[name] = _checked(name, value, spelling)
    return options


def _checked(name: str, value: Any, spelling: str = "") -> Any:
    values = OPTIONS[name].values
    if values.kind == list[str] and isinstance(value, str):
        value = [value]
    if not values.accepts(value):
        raise InputError(f"{spelling or name} must be {values.described}, not {value!r:.60}.")
    return value


def checked_context(asked: int | None, trained: int, name: str) -> int:
    if asked is None or asked == 0:
        return trained
    if type(asked) is not int or not 2 <= asked <= trained:
        raise InputError(f"{name} takes a context of 2 to {trained} tokens, not {asked!r}; ask for one in that range.")
    return asked


def default_context(checkpoint: "Checkpoint", trained: int) -> int:
    stated = checkpoint.metadata.get("general.default_context")
    return stated if type(stated) is int and 2 <= stated < trained else trained


def model_defaults(checkpoint: "Checkpoint") -> Options:
    """What the model's maker recommends. generation_config.json's limit on length is left: a reply runs to its end."""
    from mlx_run.quant.files.checkpoint import read_json

    keys = {name: option.gguf_key for name, option in OPTIONS.items() if option.gguf_key}
    if checkpoint.is_gguf:
        keys = {name: option.gguf_key or name for name, option in OPTIONS.items() if option.in_requests}
        stated = {name: checkpoint.metadata.get(f"general.sampling.{key}") for name, key in keys.items()}
    else:
        file = checkpoint.path / "generation_config.json"
        stated = read_json(file) if file.exists() else {}
        # As in transformers, a file that asks for no sampling means greedy.
        samples = stated.get("do_sample", "temperature" in stated or not file.exists())
        stated |= {} if samples else {"temperature": 0}
    options = Options()
    for name in keys:
        with suppress(InputError):  # a recommendation that makes no sense is no reason to refuse the model
            options = options.merged(**{name: stated.get(name)})
    return options
