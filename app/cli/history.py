"""`mlx-run history`: the saved conversations."""

import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer, confirm

from mlx_run.app.cli.options import JsonOption
from mlx_run.app.console.output import has_keyboard, notice, print_json, print_table, printable
from mlx_run.app.system.plaintext import argument_text
from mlx_run.errors import InputError

if TYPE_CHECKING:
    from mlx_run.app.chat.store import History

PAGE_LENGTH = 20

history = Typer(rich_markup_mode=None)

IdArgument = Annotated[int, Argument(metavar="ID", help="As listed by `mlx-run history`.")]
IdsArgument = Annotated[list[int] | None, Argument(metavar="ID...", help="As listed by `mlx-run history`.")]
AllOption = Annotated[bool, Option("--all", help="Every conversation.")]
LimitOption = Annotated[int, Option("-n", "--limit", metavar="N", min=0, help="List at most N. 0: all.")]


@history.callback(invoke_without_command=True)
def overview(context: Context, limit: LimitOption = PAGE_LENGTH, as_json: JsonOption = False) -> None:
    """List, search, export and delete saved conversations."""
    if context.invoked_subcommand is None:
        _print_listings("", limit, as_json)
        return
    given = {"limit": limit} if limit != PAGE_LENGTH else {}
    given |= {"as_json": True} if as_json else {}
    command = context.command.commands[context.invoked_subcommand]  # type: ignore[attr-defined]
    if unknown := given.keys() - {parameter.name for parameter in command.params}:
        context.fail(f"{command.name} does not take {'--limit' if 'limit' in unknown else '--json'}.")
    context.default_map = {command.name: given}


@history.command("list")
def list_(limit: LimitOption = PAGE_LENGTH, as_json: JsonOption = False) -> None:
    """List the latest conversations. The word `list` may be left out."""
    _print_listings("", limit, as_json)


@history.command()
def search(
    words: Annotated[list[str], Argument(metavar="WORD...", help="Words or parts of words, in any case.")],
    limit: LimitOption = PAGE_LENGTH,
    as_json: JsonOption = False,
) -> None:
    """List the conversations that hold all the words."""
    _print_listings(argument_text(" ".join(words), "The search").strip(), limit, as_json)


@history.command()
def show(conversation_id: IdArgument) -> None:
    """Show a conversation as the chat did."""
    from rich.console import Console
    from rich.text import Text

    from mlx_run.app.terminal.transcript import print_messages

    conversation, console = _store().get(conversation_id), Console()
    lines = [conversation.title, f"{conversation.model}, {_when(conversation.updated)}"]
    lines += [f"System prompt: {conversation.system}"] * bool(conversation.system)
    console.print(Text(printable("\n".join(lines)) + "\n", "dim"))
    print_messages(console, conversation, conversation.messages)


@history.command()
def export(ids: IdsArgument = None, every: AllOption = False, as_json: JsonOption = False) -> None:
    """Print conversations as Markdown, or as JSON with every version."""
    from mlx_run.app.chat import export

    document = (export.as_json if as_json else export.as_markdown)(_store().get_many(_chosen(ids, every)))
    print(printable(document) if sys.stdout.isatty() else document, end="")


@history.command()
def rename(
    conversation_id: IdArgument, title: Annotated[list[str], Argument(metavar="TITLE", help="The new title.")]
) -> None:
    """Give a conversation a new title."""
    from mlx_run.app.chat.chat import Chat

    chat = Chat(_store().get(conversation_id))
    chat.rename(argument_text(" ".join(title), "The title"))
    if chat.problem:
        raise chat.problem


@history.command()
def delete(
    ids: IdsArgument = None,
    every: AllOption = False,
    yes: Annotated[bool, Option("-y", "--yes", help="With --all: do not ask first.")] = False,
) -> None:
    """Delete conversations for good."""
    chosen = set(_chosen(ids, every))
    count = f"{len(chosen):,} conversation{'' if len(chosen) == 1 else 's'}"
    if every and chosen and not yes:
        if not has_keyboard():
            raise InputError(f"This would delete {count} for good: add --yes if you mean it.")
        confirm(f"Delete {count} for good?", abort=True, err=True)
    _store().delete(*chosen)
    notice(f"Deleted {count}.")


def _store() -> "History":
    from mlx_run.app.chat.store import History

    return History()


def _chosen(ids: list[int] | None, every: bool) -> list[int]:
    if bool(ids) == every:
        raise InputError("Give either the ids that `mlx-run history` lists, or --all.")
    return ids or [listing.id for listing in reversed(_store().listings(limit=None))]


def _print_listings(query: str, limit: int, as_json: bool) -> None:
    found = _store().listings(query, limit=limit + 1 if limit else None)
    shown = found[: limit or None]
    if as_json:
        print_json([asdict(listing) for listing in shown])
    elif not shown:
        notice("No conversation holds those words." if query else "No conversations yet: `mlx-run chat` starts one.")
    else:
        rows = [["ID", "LAST USED", "TITLE"]]
        for listing in shown:
            rows.append([str(listing.id), _when(listing.updated), listing.title])
            if listing.excerpt not in ("", listing.title):
                rows.append(["", "", f"  {listing.excerpt}"])
        print_table(rows, right=[0])
    if len(found) > len(shown):
        notice("There are more: --limit 0 lists them all.")


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
