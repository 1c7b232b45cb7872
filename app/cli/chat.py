"""`mlx-run chat`: a conversation in the terminal."""

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from mlx_run.app.cli.options import (
    Loading,
    NoThinkOption,
    Sampling,
    StatsOption,
    SystemOption,
    complete_model,
    with_groups,
)
from mlx_run.app.cli.sharing import Sharing
from mlx_run.app.console.output import has_keyboard
from mlx_run.app.system.plaintext import argument_text
from mlx_run.errors import InputError

if TYPE_CHECKING:
    from mlx_run.app.remote.model import AnyModel


@with_groups
def chat(
    *,
    loading: Loading,
    system: SystemOption = None,
    latest: Annotated[bool, Option("--continue", help="Go on with the latest conversation.")] = False,
    resume: Annotated[
        int | None, Option("--resume", metavar="ID", help="Go on with a conversation from `mlx-run history`.")
    ] = None,
    no_think: NoThinkOption = False,
    sharing: Sharing,
    sampling: Sampling,
    stats: StatsOption = False,
) -> None:
    """Chat in the terminal. Conversations are saved."""
    if latest and resume is not None:
        raise InputError("--continue and --resume each name a conversation: give only one.")
    if not (has_keyboard() and sys.stdout.isatty()):
        raise InputError('The chat needs a terminal: for pipes and scripts, use `mlx-run "text"`.')
    from rich.console import Console

    from mlx_run.app.chat.chat import Chat
    from mlx_run.app.chat.defaults import latest_conversation, new_conversation, own_model
    from mlx_run.app.chat.store import History
    from mlx_run.app.terminal.loop import converse
    from mlx_run.app.terminal.session import Session

    conversation = latest_conversation() if latest else new_conversation() if resume is None else History().get(resume)
    if loading.ref is None:
        loading = replace(loading, model=own_model(conversation))
    window = Chat(conversation)
    window.change(
        system=conversation.system if system is None else argument_text(system, "The system prompt"),
        options=sampling.options() | ({"think": False} if no_think else {}),
    )

    def load(ref: str | None) -> "AnyModel":
        # -q, -c and --force were chosen for the first model.
        return sharing.open(loading if ref is None else Loading(ref, dtype=loading.dtype))

    converse(Session(Console(), window, load, complete_model, stats=stats))
