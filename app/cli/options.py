"""The options that commands share, singly and in groups.

@with_groups
def command(loading: Loading, sampling: Sampling, stats: StatsOption = False) -> None:
    loading.load().generate("text", **sampling.options())
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from mlx_run.app.cli.declared import Argument, Option
from mlx_run.app.console.output import notice, progress_bar
from mlx_run.app.exchange.options import SETTINGS, read_options
from mlx_run.errors import InputError
from mlx_run.progress import Progress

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


@dataclass(frozen=True)
class Loading:
    """Which model, and how to load it."""

    model: ModelOption = None
    hf_repo: Annotated[str | None, Option("-hf", "--hf-repo", metavar="REPO", help="As -m owner/repo[:Q4_K_M].")] = None
    hf_file: Annotated[str | None, Option("--hf-file", metavar="FILE", help="The file in --hf-repo.")] = None
    context: ContextOption = None
    dtype: DtypeOption = None
    quantize: QuantizeOption = None
    draft_model: Annotated[
        str | None,
        Option(
            "-md",
            "--draft-model",
            metavar="MODEL",
            help="A small model of the same family, to guess ahead.",
            autocompletion=complete_model,
        ),
    ] = None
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
        return {
            "dtype": self.dtype,
            "context": self.context or None,
            "quantize": self.quantize,
            "draft_model": self.draft_model,
            "force": self.force,
        }

    def load(self) -> "Model":
        from mlx_run.app.api.loading import load

        with self.shown() as progress:
            return load(self.ref, **self.keywords(), progress=progress)

    @contextmanager
    def shown(self) -> Iterator[Progress]:
        """Progress bars for fetching and loading. After the starter's first run, a better model is suggested."""
        from mlx_run.app.library.catalog import STARTER, first_run_advice
        from mlx_run.app.system.settings import default_model

        with progress_bar(self.ref or default_model() or STARTER.ref) as progress:
            yield progress
        if self.ref is None and (advice := first_run_advice()):
            notice(advice)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _flag_field(name: str) -> tuple[str, Any, None]:
    """A setting as an option of the command line. A switch is on by default, so its flag turns it off."""
    setting = SETTINGS[name]
    if (kind := setting.values.kind) is bool:
        option = Option(_flag(f"no_{name}"), help=f"Do not {setting.help[0].lower()}{setting.help[1:]}")
    else:
        flags = filter(None, (setting.short_flag, *map(_flag, (*setting.aliases, name))))
        option = Option(*flags, metavar={int: "N", float: "X"}.get(kind, "TEXT"), help=setting.help)
    return name, Annotated[kind | None, option], None


_Flags: Any = make_dataclass("_Flags", map(_flag_field, SETTINGS), frozen=True)


@dataclass(frozen=True)
class Sampling(_Flags):  # type: ignore[misc]
    """How to choose tokens, and when to stop. What is not given comes from the model's own settings."""

    def options(self) -> dict[str, Any]:
        """Those that were given, for `Model.stream` and its kin. Checked here, so a mistake costs no model load."""
        try:
            return read_options({name: False if value is True else value for name, value in asdict(self).items()})
        except InputError as error:
            name, _, rest = str(error).partition(" ")
            raise InputError(f"{_flag(name)} {rest}") from None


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
