"""`mlx-run chat`: a conversation in the terminal."""

import sys
from dataclasses import replace
from typing import Annotated

from typer import Option

from mlx_run.app.cli.options import Loading, NoThinkOption, Sampling, StatsOption, SystemOption, with_groups
from mlx_run.app.console.output import has_keyboard
from mlx_run.app.system.plaintext import argument_text
from mlx_run.errors import InputError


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
    sampling: Sampling,
    stats: StatsOption = False,
) -> None:
    """Chat in the terminal. Conversations are saved."""
    if latest and resume is not None:
        raise InputError("--continue and --resume each name a conversation: give only one.")
    if not (has_keyboard() and sys.stdout.isatty()):
        raise InputError('The chat needs a terminal: for pipes and scripts, use `mlx-run "text"`.')
    from rich.console import Console

    from mlx_run.app.chat.conversation import Conversation
    from mlx_run.app.chat.store import History
    from mlx_run.app.library.resolve import local_path
    from mlx_run.app.terminal.chat import Chat
    from mlx_run.app.terminal.loop import converse

    history = History()
    if latest:
        resume = next((listing.id for listing in history.listings(limit=1)), None)
        if resume is None:
            raise InputError("There is no conversation to continue yet: `mlx-run chat` starts one.")
    conversation = Conversation() if resume is None else history.get(resume)
    if loading.ref is None and conversation.model:
        if conversation.model.startswith("/") and not local_path(conversation.model):
            raise InputError(f"This conversation's model, {conversation.model}, is gone: name one with -m.")
        loading = replace(loading, model=conversation.model)
    session = Chat(Console(), history, conversation, loading, stats=stats)
    session.change(
        system=conversation.system if system is None else argument_text(system, "The system prompt"),
        options=conversation.options | sampling.options() | ({"think": False} if no_think else {}),
    )
    converse(session)
