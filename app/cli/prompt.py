"""`mlx-run prompt`: one question, one reply."""

import json
import os
import re
import shlex
import stat
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Annotated, Any

from mlx_run.app.chat.chat import Chat
from mlx_run.app.chat.conversation import Attachment, Conversation, Message
from mlx_run.app.chat.defaults import latest_conversation, model_ref, own_model
from mlx_run.app.cli.declared import Argument, Option
from mlx_run.app.cli.options import Loading, NoThinkOption, Sampling, StatsOption, SystemOption, with_groups
from mlx_run.app.cli.sharing import Sharing
from mlx_run.app.console.output import has_input, notice, progress_bar
from mlx_run.app.console.replies import write_reply
from mlx_run.app.exchange.reply import Piece
from mlx_run.app.library.files import expand
from mlx_run.app.system.plaintext import argument_text, read_text, read_text_file
from mlx_run.app.system.signals import exiting_on_signals
from mlx_run.errors import Error, InputError

_WORDS_LOOKED_UP = 200
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}


@with_groups
def prompt(
    *,
    text: Annotated[list[str] | None, Argument(metavar="TEXT", help="The prompt. Piped text goes before it.")] = None,
    loading: Loading,
    flagged: Annotated[str | None, Option("-p", "--prompt", metavar="TEXT", help="The prompt, as an option.")] = None,
    files: Annotated[
        list[str] | None, Option("-f", "--file", metavar="FILE", help="Attach a text file. May be repeated.")
    ] = None,
    follows: Annotated[bool, Option("--continue", help="Follow up on the last saved answer.")] = False,
    no_save: Annotated[bool, Option("--no-save", help="Keep this out of the saved conversations.")] = False,
    system: SystemOption = None,
    escape: Annotated[bool, Option("-e", "--escape", help=r"Read \n, \t, \xHH and the like in arguments.")] = False,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    no_think: NoThinkOption = False,
    as_json: Annotated[bool, Option("--json", help="Make the reply a JSON object.")] = False,
    schema: Annotated[
        str | None, Option("--schema", metavar="SCHEMA", help="Make the reply fit a JSON schema: its text or its file.")
    ] = None,
    sharing: Sharing,
    sampling: Sampling,
    stats: StatsOption = False,
) -> None:
    """Answer one prompt. The word `prompt` may be left out."""

    def read(argument: str, name: str) -> str:
        decoded = argument_text(argument, name)
        return _unescape(decoded) if escape else decoded

    if raw and (system is not None or no_think or follows):
        raise InputError("--system, --no-think and --continue need the chat template, which --raw leaves out.")
    options: dict[str, Any] = sampling.options() | ({"think": False} if no_think else {})
    if "stop" in options:
        options["stop"] = [read(stop, "--stop") for stop in options["stop"]]
    if schema is not None or as_json:
        options["schema"] = {"type": "object"} if schema is None else _read_schema(schema)
    typed = read(" ".join(([] if flagged is None else [flagged]) + (text or [])), "The prompt")
    attachments = tuple(Attachment(path, read_text_file(path)) for path in files or ())
    question = _with_piped_text(typed, has_files=bool(files))

    conversation = latest_conversation() if follows else Conversation()
    if loading.ref is None:
        loading = replace(loading, model=own_model(conversation))
    if follows and sys.stderr.isatty():  # It is not the last answer if that was piped or not saved.
        notice(f"Conversation {conversation.id}: {conversation.title}")
    given = {} if system is None else {"system": read(system, "The system prompt")}
    max_tokens = (conversation.options | options).get("max_tokens")
    chat, model = Chat(conversation), sharing.open(loading)
    with progress_bar() as progress, ExitStack() as opened:
        if raw:
            whole = Message("user", question, attachments=attachments).full_text
            stream = model.stream(whole, progress=progress, **options)
        else:
            turn = chat.send(question, attachments)
            turn.system = given.get("system", turn.system)
            stream = turn.open(model, progress, **options)
        pieces: Iterable[Piece] = opened.enter_context(stream)
        if not (raw or no_save) and (follows or sys.stdout.isatty()):
            chat.change(model=model_ref(model.name, model.path), **given)
            opened.enter_context(exiting_on_signals())
            pieces = opened.enter_context(turn.recording(stream))
        write_reply(pieces, stream.reply, max_tokens=max_tokens, own_limit=model.defaults.max_tokens, stats=stats)
    if chat.problem:
        notice(f"The conversation is not saved. {chat.problem}")
    if "schema" in options and stream.reply.finish_reason == "length":
        limit = "-n" if stream.reply.stats.reply_tokens in (max_tokens, model.defaults.max_tokens) else "-c"
        raise Error(f"The reply was cut before its JSON was complete: raise {limit}, or ask for less.")


def _with_piped_text(typed: str, *, has_files: bool) -> str:
    """Says so if the user seems to mean text that the model will not see: it would invent the contents."""
    piped = read_text(sys.stdin.buffer, "Standard input") if has_input() and not sys.stdin.isatty() else ""
    if not (piped or typed or has_files):
        raise InputError('There is no prompt: give one, as in `mlx-run "Why is the sky blue?"`, or pipe text in.')
    if not piped.strip() and _is_fed():
        notice("Standard input was empty, so the model gets no text from it.")
    elif not (piped or has_files) and (file := _named_file(typed)):
        notice(f"The model sees only the name {file}: add `-f {shlex.quote(file)}` to show it the file.")
    return piped.rstrip("\n") + "\n\n" + typed if piped and typed else piped or typed


def _is_fed() -> bool:
    """By a pipe or a file, and not by a terminal or /dev/null."""
    try:
        return has_input() and stat.S_IFMT(os.fstat(sys.stdin.fileno()).st_mode) in (stat.S_IFIFO, stat.S_IFREG)
    except OSError:
        return False


def _named_file(typed: str) -> str | None:
    words = (word.lstrip("\"'`(").rstrip("\"'`).,:;?!") for word in typed.split()[:_WORDS_LOOKED_UP])
    return next((word for word in words if os.path.isfile(expand(word))), None)  # noqa: PTH113 (Path's own may raise)


def _unescape(text: str) -> str:
    """llama.cpp's escapes. A run of \\xHH spells UTF-8 bytes, and any other backslash stays."""

    def expand(match: re.Match[str]) -> str:
        if match[1]:
            return _ESCAPES[match[1]]
        try:
            return bytes.fromhex(match[0].replace("\\x", "")).decode()
        except UnicodeDecodeError:
            raise InputError(f"{match[0]} is not UTF-8: write the character itself, or all of its bytes.") from None

    return re.sub(r"""\\([nrt'"\\])|(?:\\x[0-9a-fA-F]{2})+""", expand, text)


def _read_schema(source: str) -> Any:
    try:
        return json.loads(source if source.lstrip().startswith("{") else read_text_file(source))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--schema is not valid JSON: {error}.") from None
