"""From a command line to its command, importing no other."""

import functools
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from inspect import Signature, signature
from typing import Annotated, Any, get_args

import typer
from typer.core import TyperGroup, TyperOption
from typer.main import get_command

from mlx_run.app.cli import COMMANDS
from mlx_run.app.cli.declared import Argument, Option
from mlx_run.app.cli.slips import meant
from mlx_run.app.console.output import has_keyboard, print_error

PROGRAM = "mlx-run"
_OWN_OPTIONS = ("-h", "--help", "--version", "--install-completion", "--show-completion")


def dispatch(arguments: list[str]) -> int:
    group = command_group()
    if "_MLX_RUN_COMPLETE" in os.environ:
        group.main(prog_name=PROGRAM)
    try:
        with group.make_context(PROGRAM, arguments) as context:
            group.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    except typer.Abort:
        return 1
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", PROGRAM)
        message = error.format_message().replace("Value error, ", "")
        dashed_text = any(word.startswith("-") and " " in word.partition("=")[0] for word in arguments)
        remedy = "Put `--` before text that starts with a dash." if dashed_text else f"See `{command} --help`."
        print_error(f"{message}{'' if message.endswith(('.', '?')) else '.'} {remedy}")
        return error.exit_code
    finally:
        sys.stdout.flush()
    return 0


def command_group() -> Any:
    app = typer.Typer(rich_markup_mode=None)
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 120}
    app.callback(cls=_Commands, context_settings=settings, subcommand_metavar="[TEXT | COMMAND ...]")(_root)
    return get_command(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(PROGRAM, version(PROGRAM))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run GGUF files and Hugging Face checkpoints with MLX.

    \b
      mlx-run "Why is the sky blue?"      Ask the default model.
      mlx-run -m phi3 "And at dusk?"      Ask another: a name, path or owner/repo.
      cat notes.md | mlx-run "Summarise"  Piped text joins the prompt.
      mlx-run                             Chat.

    Text without a command goes to `prompt`: `mlx-run prompt --help` lists its options.
    """


class _Commands(TyperGroup):
    """Builds each command when it is asked for, and supplies the one that a command line leaves out."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in COMMANDS and cmd_name not in self.commands:
            target = getattr(import_module(f"mlx_run.app.cli.{cmd_name}"), cmd_name)
            holder = typer.Typer(rich_markup_mode=None, add_completion=False)
            if isinstance(target, typer.Typer):
                for each in filter(None, (target.registered_callback, *target.registered_commands)):
                    each.callback = _for_typer(each.callback)
                holder.add_typer(target, name=cmd_name)
                self.add_command(get_command(holder).commands[cmd_name])  # type: ignore[attr-defined]
            else:
                holder.command(cmd_name)(_for_typer(target))
                self.add_command(get_command(holder))
        return self.commands.get(cmd_name)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        first = args[0] if args else ""
        if first in COMMANDS or first in _OWN_OPTIONS or (ctx.resilient_parsing and not args):
            return super().parse_args(ctx, args)
        at = self._first_text(ctx, args)
        if at is not None and args[at] in COMMANDS:
            return super().parse_args(ctx, [args[at], *args[:at], *args[at + 1 :]])
        at_keyboard = has_keyboard() and not ctx.resilient_parsing
        if at_keyboard and at == 0 and (other := meant(args)):
            ctx.fail(
                f"'{first}' is not a command: try `{PROGRAM} {other}`, or `{PROGRAM} prompt {first}` to ask a model."
            )
        chats = at_keyboard and at is None and sys.stdout.isatty() and not {"-f", "--file"}.intersection(args)
        return super().parse_args(ctx, ["chat" if chats else "prompt", *args])

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        items = super().shell_complete(ctx, incomplete) + self.get_command(ctx, "prompt").shell_complete(
            ctx, incomplete
        )
        return list({item.value: item for item in items}.values())

    def _first_text(self, ctx: Any, args: Sequence[str]) -> int | None:
        """Where the first word stands that is neither an option nor its value, or that gives a prompt."""
        words = enumerate(args)
        for at, word in words:
            if word == "--" or word.startswith(("-p", "--prompt")) or not word.startswith("-"):
                return at
            if self._takes_value(ctx, word):
                next(words, None)
        return None

    def _takes_value(self, ctx: Any, word: str) -> bool:
        """As the first command that knows the option has it."""
        options = (option for name in COMMANDS for option in self.get_command(ctx, name).params)
        return next(
            (not each.is_flag for each in options if isinstance(each, TyperOption) and word in each.opts), False
        )


def _for_typer(command: Any) -> Any:
    """The command, with typer's own options in place of our declarations."""

    def converted(annotation: Any) -> Any:
        match get_args(annotation):
            case (kind, Option() as ours):
                make = typer.Argument if isinstance(ours, Argument) else typer.Option
                return Annotated[kind, make(*ours.flags, **ours.settings)]
        return annotation

    @functools.wraps(command)
    def call(**values: Any) -> None:
        command(**values)

    parameters = [
        each.replace(annotation=converted(each.annotation)) for each in signature(command).parameters.values()
    ]
    call.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call
