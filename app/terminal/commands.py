"""The slash commands."""

import json
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from rich.table import Table
from rich.text import Text

from mlx_run.app.chat.conversation import Attachment
from mlx_run.app.cli.options import complete_model
from mlx_run.app.console.replies import describe_stats
from mlx_run.app.exchange.options import Options
from mlx_run.app.library.resolve import local_path
from mlx_run.app.system.plaintext import read_text_file
from mlx_run.app.terminal.chat import Chat
from mlx_run.errors import InputError

_COMMAND = re.compile(r"/([a-z]*|\?)(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"": "help", "?": "help", "bye": "exit", "quit": "exit", "clear": "new"}
_SETTINGS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("max_tokens", "seed", "stop", "think", "draft"),
)
_SETTING_ALIASES = {"temp": "temperature", "repeat_penalty": "repetition_penalty"}
_KEYS = {
    "Enter": "Send",
    "Ctrl-J, \\ Enter": "Start a new line; a paste keeps its own",
    "Up, Ctrl-R": "Recall or search what you wrote before",
    "Ctrl-C": "Stop the reply, or clear the line",
    "Ctrl-D": "Leave",
}


@dataclass(frozen=True)
class _Command:
    run: Callable[[Chat, str], None]
    summary: str
    argument: str = ""
    choices: Callable[[str], Iterable[str]] = lambda _: ()


def is_command(line: str) -> bool:
    return bool(_COMMAND.fullmatch(line.rstrip()))


def obey(chat: Chat, line: str) -> None:
    """Run a command, or send anything else, such as `/etc/hosts is what?`. Raises EOFError to leave."""
    match = _COMMAND.fullmatch(line.rstrip())
    if not match:
        chat.send(line.strip("\n"))
        return
    name, argument = _ALIASES.get(match[1], match[1]), match[2] or ""
    if len(begun := [each for each in _COMMANDS if each.startswith(name)]) == 1:
        name = begun[0]
    if name not in _COMMANDS and begun:
        raise InputError(f"/{name} could be {' or '.join(f'/{each}' for each in begun)}: type more of it.")
    if name not in _COMMANDS:
        way_on = next((f"did you mean /{near}?" for near in get_close_matches(name, _COMMANDS)), "/help lists them.")
        raise InputError(f"/{name} is not a command: {way_on} A space before it sends it as text.")
    if argument and not _COMMANDS[name].argument:
        raise InputError(f"/{name} takes nothing after it.")
    _COMMANDS[name].run(chat, argument)


class CommandCompleter(Completer):
    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        match = _COMMAND.fullmatch(document.text_before_cursor)
        if not match:
            return
        name, argument = match.groups()
        if argument is None:
            for each, command in _COMMANDS.items():
                if each.startswith(name):
                    yield Completion(f"/{each}", -len(name) - 1, display_meta=command.summary)
        elif name in _COMMANDS:
            for choice in _COMMANDS[name].choices(argument):
                yield Completion(choice, -len(argument), display=choice[argument.rfind("/") + 1 :])


def _print_columns(chat: Chat, rows: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 3))
    for name, value in rows.items():
        table.add_row(Text(name), Text(value, "dim"))
    chat.console.print(table, "")


def _help(chat: Chat, _: str) -> None:
    commands = {f"/{name} {command.argument}": command.summary for name, command in _COMMANDS.items()}
    _print_columns(chat, commands | {"": ""} | _KEYS)


def _new(chat: Chat, _: str) -> None:
    chat.start_new()
    chat.say("New conversation.")


def _system(chat: Chat, text: str) -> None:
    if text:
        chat.change(system="" if text == "none" else text)
    chat.say(f"System prompt: {chat.conversation.system or 'none'}")


def _model(chat: Chat, ref: str) -> None:
    if ref:
        chat.switch_model(" ".join(_paths(ref)))
    chat.say(f"Model: {chat.model.name}, with a context of {chat.model.context_length:,} tokens.")


def _file(chat: Chat, argument: str) -> None:
    if argument == "none":
        chat.attachments = []
    else:
        chat.attachments += [Attachment(path.rpartition("/")[2], read_text_file(path)) for path in _paths(argument)]
    files = ", ".join(f"{file.name} ({len(file.text):,} characters)" for file in chat.attachments)
    chat.say(f"Your next message will include {files}. /file none drops them." if files else "No file is attached.")


def _paths(argument: str) -> list[str]:
    """A completed path stands as it is; files dragged to the window arrive quoted as for a shell."""
    if not local_path(argument):
        with suppress(ValueError):
            return shlex.split(argument)
    return [argument]


def _complete_path(typed: str) -> Iterator[str]:
    for path in PathCompleter(expanduser=True).get_completions(Document(typed), CompleteEvent()):
        yield typed + path.text + "/" * path.display_text.endswith("/")


def _set(chat: Chat, argument: str) -> None:
    name, _, value = re.sub(r"\s*=\s*|\s+", " ", argument, count=1).partition(" ")
    name = name.lstrip("-").replace("-", "_")
    name = _SETTING_ALIASES.get(name, name)
    if name and name not in _SETTINGS:
        raise InputError(f"There is no setting called {name}: /set lists them.")
    if value:
        options = {key: old for key, old in chat.conversation.options.items() if key != name}
        chat.change(options=options if value == "default" else options | {name: _setting(name, value)})
    _print_columns(chat, {each: _describe_setting(chat, each) for each in ([name] if name else _SETTINGS)})


def _setting(name: str, text: str) -> Any:
    if name in ("think", "draft"):
        if text not in ("on", "off"):
            raise InputError(f"{name} is on, off or default.")
        return text == "on"
    value: Any = text
    with suppress(ValueError, RecursionError):
        value = json.loads(re.sub(r"^\.", "0.", text))
    if value is None or (name == "stop" and not isinstance(value, str | list)):
        value = text
    Options().merged(**{name: value})
    return value


def _describe_setting(chat: Chat, name: str) -> str:
    options = chat.conversation.options
    value = options.get(name, getattr(chat.model.defaults, name, None))
    if value in (None, ()):
        return "default"
    shown = ("on" if value else "off") if isinstance(value, bool) else json.dumps(value)
    return shown if name in options else f"{shown} (default)"


def _stats(chat: Chat, _: str) -> None:
    stats = next((message.stats for message in reversed(chat.conversation.messages) if message.stats), None)
    if stats is None:
        raise InputError("There are no figures until there is a reply.")
    used = f"Context: {stats.prompt_tokens + stats.reply_tokens:,} of {chat.model.context_length:,} tokens."
    chat.say(f"{describe_stats(stats)} {used}".replace(". ", ".\n"))


def _exit(chat: Chat, _: str) -> None:
    raise EOFError


_COMMANDS = {
    "help": _Command(_help, "Show the commands and keys"),
    "new": _Command(_new, "Start a new conversation with the same settings"),
    "retry": _Command(lambda chat, _: chat.retry(), "Answer the last message again"),
    "system": _Command(_system, "Show or set the system prompt", "[TEXT|none]"),
    "model": _Command(
        _model,
        "Show or switch the model",
        "[MODEL]",
        lambda typed: _complete_path(typed) if typed.startswith(("/", "~", ".")) else complete_model(typed),
    ),
    "file": _Command(_file, "Attach text files to the next message", "[PATH...|none]", _complete_path),
    "set": _Command(
        _set,
        "Show or change settings, as in /set temp 0.2",
        "[NAME VALUE]",
        lambda typed: [name for name in _SETTINGS if name.startswith(typed)],
    ),
    "stats": _Command(_stats, "Show the last reply's speed, and the context used"),
    "exit": _Command(_exit, "Leave"),
}
