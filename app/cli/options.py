"""The options that commands share, singly and in groups.

@with_groups
def command(loading: Loading, sampling: Sampling, stats: StatsOption = False) -> None:
    loading.load().generate("text", **sampling.options())
"""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from mlx_run.app.console.output import notice, progress_bar
from mlx_run.errors import InputError

if TYPE_CHECKING:
    from mlx_run.app.api.model import Model


def complete_model(incomplete: str) -> list[str]:
    from mlx_run.app.library.catalog import CATALOG
    from mlx_run.app.library.stores import stored_models

    names = [model.name for model in CATALOG] + [model.name for model in stored_models()]
    # The shell evaluates what it is given, and these names come from other programs' folders.
    return [name for name in names if name.startswith(incomplete) and re.fullmatch(r"[\w.:/@+-]+", name)]


_MODEL = "A short name, a name from `mlx-run models`, a file, a folder, owner/repo[:Q4_K_M] or its address."

ModelArgument = Annotated[str, Argument(metavar="MODEL", help=_MODEL, autocompletion=complete_model)]
OptionalModelArgument = Annotated[str | None, Argument(metavar="MODEL", help=_MODEL, autocompletion=complete_model)]
ModelOption = Annotated[
    str | None, Option("-m", "--model", metavar="MODEL", help=_MODEL, autocompletion=complete_model)
]
DtypeOption = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    Option("--dtype", metavar="TYPE", help="Compute in float32, float16 or bfloat16. Default: best for the device."),
]
ContextOption = Annotated[
    int | None,
    Option("-c", "--ctx-size", min=0, metavar="N", help="Tokens of context. Default, or 0: the model's own."),
]
QuantizeOption = Annotated[
    int | None, Option("-q", "--quantize", metavar="BITS", help="Quantise while loading, to save memory. Lossy.")
]
ForceOption = Annotated[bool, Option("--force", help="Run even if the model does not seem to fit in memory.")]
SystemOption = Annotated[str | None, Option("-s", "--system", metavar="TEXT", help="The system prompt.")]
NoThinkOption = Annotated[bool, Option("--no-think", help="Turn a reasoning model's reasoning off.")]
StatsOption = Annotated[bool, Option("--stats", help="Report tokens, speed and memory on standard error.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]


def _number(*names: str, help: str, metavar: str = "X") -> Any:
    return Option(*names, metavar=metavar, help=help)


@dataclass(frozen=True)
class Loading:
    """Which model, and how to load it."""

    model: ModelOption = None
    hf_repo: Annotated[str | None, Option("-hf", "--hf-repo", metavar="REPO", help="As -m owner/repo[:Q4_K_M].")] = None
    hf_file: Annotated[str | None, Option("--hf-file", metavar="FILE", help="The file in --hf-repo.")] = None
    context: ContextOption = None
    dtype: DtypeOption = None
    quantize: QuantizeOption = None
    force: ForceOption = False

    @property
    def ref(self) -> str | None:
        """None means the default model."""
        if self.hf_repo is None:
            if self.hf_file is not None:
                raise InputError("--hf-file needs --hf-repo to say which repository holds the file.")
            return self.model
        if self.model is not None:
            raise InputError("-m and --hf-repo each name a model: give only one.")
        return f"hf://{self.hf_repo.partition(':')[0]}/{self.hf_file}" if self.hf_file else f"hf://{self.hf_repo}"

    def keywords(self) -> dict[str, Any]:
        """For `mlx_run.load`, beside `ref`."""
        return {"dtype": self.dtype, "context": self.context or None, "quantize": self.quantize, "force": self.force}

    def load(self) -> "Model":
        """Fetch and load with progress bars. The starter's first run suggests a better model."""
        from mlx_run.app.api.loading import load
        from mlx_run.app.library.catalog import STARTER, first_run_advice
        from mlx_run.app.system.settings import default_model

        with progress_bar(self.ref or default_model() or STARTER.ref) as progress:
            model = load(self.ref, **self.keywords(), progress=progress)
        if self.ref is None and (advice := first_run_advice()):
            notice(advice)
        return model


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens, and when to stop. What is not given comes from the model's own settings."""

    max_tokens: Annotated[
        int | None, _number("-n", "--max-tokens", metavar="N", help="Stop after N tokens. Default, or -1: no limit.")
    ] = None
    temperature: Annotated[float | None, _number("--temp", "--temperature", help="0 or less is greedy.")] = None
    top_k: Annotated[int | None, _number("--top-k", metavar="N", help="Keep the N likeliest tokens. 0: all.")] = None
    top_p: Annotated[float | None, _number("--top-p", help="Keep the likeliest tokens that add up to X.")] = None
    min_p: Annotated[float | None, _number("--min-p", help="Drop tokens under X times the likeliest.")] = None
    repetition_penalty: Annotated[
        float | None, _number("--repeat-penalty", "--repetition-penalty", help="Over 1 discourages repeats.")
    ] = None
    presence_penalty: Annotated[
        float | None, _number("--presence-penalty", help="Lower a token's logit by X once it has appeared.")
    ] = None
    frequency_penalty: Annotated[
        float | None, _number("--frequency-penalty", help="Lower a token's logit by X each time it appears.")
    ] = None
    seed: Annotated[int | None, _number("--seed", metavar="N", help="Repeat a reply. Default, or -1: random.")] = None
    stop: Annotated[
        list[str] | None, Option("--stop", metavar="TEXT", help="End the reply before TEXT. May be repeated.")
    ] = None
    no_draft: Annotated[bool, Option("--no-draft", help="Do not draft tokens from the text so far.")] = False

    def options(self) -> dict[str, Any]:
        """Those that were given, for `Model.stream` and its kin. Checked here, so a mistake costs no model load."""
        from mlx_run.app.exchange.options import Options

        given = {name: value for name, value in asdict(self).items() if value is not None}
        if given.pop("no_draft"):
            given["draft"] = False
        for name in ("max_tokens", "seed"):
            if given.get(name) == -1:
                del given[name]
        try:
            Options().merged(**given)
        except InputError as error:
            name, _, rest = str(error).partition(" ")
            raise InputError(f"--{name.replace('_', '-')} {rest}") from None
        return given


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of each dataclass parameter as options, and hand the command the dataclass."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat += inspect.signature(groups[name]).parameters.values()
        else:
            flat.append(parameter)

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in group.__dataclass_fields__})
        command(**values)

    signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat])
    gather.__signature__ = signature  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return gather
