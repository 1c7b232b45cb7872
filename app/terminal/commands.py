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

from mlx_run.app.chat.conversation import Attachment, title_for
from mlx_run.app.chat.defaults import set_defaults
from mlx_run.app.console.output import printable
from mlx_run.app.console.replies import describe_stats
from mlx_run.app.exchange.chat_options import ChatOptions
from mlx_run.app.exchange.options import NAMES, SETTINGS, read_options
from mlx_run.app.library.resolve import local_path
from mlx_run.app.system.plaintext import read_text_file
from mlx_run.app.terminal.session import Session
from mlx_run.errors import InputError

_COMMAND = re.compile(r"/([a-z]*|\?)(?:\s(.*))?", re.DOTALL)
_ALIASES = {
    "": "help",
    "?": "help",
    "bye": "exit",
    "quit": "exit",
    "clear": "new",
    "r": "retry",
    "re": "retry",
    "e": "exit",
}
_SWITCHES = ("think", *(name for name, option in SETTINGS.items() if option.values.kind is bool))
_SETTINGS = (*SETTINGS, "think", "reasoning_effort", "reasoning_budget")
_KEYS = {
    "Enter": "Send",
    "Ctrl-J, \\ Enter": "Start a new line; a paste keeps its own",
    "Up, Ctrl-R": "Recall or search what you wrote before",
    "Ctrl-C": "Stop the reply, or clear the line",
    "Ctrl-D": "Leave",
}


@dataclass(frozen=True)
class _Command:
    run: Callable[[Session, str], None]
    summary: str
    argument: str = ""
    choices: Callable[[Session, str], Iterable[str]] = lambda *_: ()


def holds_a_message(line: str) -> bool:
    match = _COMMAND.fullmatch(line.rstrip())
    return not match or bool(match[2] and _meant(match[1]) == ["edit"])


def _meant(name: str) -> list[str]:
    return [each for each in _COMMANDS if each.startswith(_ALIASES.get(name, name))]


def obey(session: Session, line: str) -> None:
    """Run a command, or send anything else, such as `/etc/hosts is what?`. Raises EOFError to leave."""
    match = _COMMAND.fullmatch(line.rstrip())
    if not match:
        session.send(line.strip("\n"))
        return
    name, argument = match.groups("")
    if len(meant := _meant(name)) > 1:
        raise InputError(f"/{name} could be {' or '.join(f'/{each}' for each in meant)}: type more of it.")
    if not meant:
        way_on = next((f"did you mean /{near}?" for near in get_close_matches(name, _COMMANDS)), "/help lists them.")
        raise InputError(f"/{name} is not a command: {way_on} A space before it sends it as text.")
    (name,) = meant
    if argument and not _COMMANDS[name].argument:
        raise InputError(f"/{name} takes nothing after it.")
    _COMMANDS[name].run(session, argument if name == "edit" else argument.lstrip())


class CommandCompleter(Completer):
    def __init__(self, session: Session) -> None:
        self._session = session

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
            for choice in _COMMANDS[name].choices(self._session, argument):
                yield Completion(choice, -len(argument), display=choice[argument.rfind("/") + 1 :])


def _print_columns(session: Session, rows: dict[str, str]) -> None:
    table = Table.grid(padding=(0, 3))
    for name, value in rows.items():
        table.add_row(Text(name), Text(printable(value), "dim"))
    session.console.print(table, "")


def _help(session: Session, _: str) -> None:
    commands = {f"/{name} {command.argument}": command.summary for name, command in _COMMANDS.items()}
    _print_columns(session, commands | {"": ""} | _KEYS)


def _new(session: Session, _: str) -> None:
    session.start_new()
    session.attachments = []
    session.say("New conversation.")


def _edit(session: Session, text: str) -> None:
    if text:
        session.answer(session.chat.edit(text))
    else:
        session.draft = f"/edit {session.chat.question().content}"


def _undo(session: Session, _: str) -> None:
    session.say(f'Took back "{title_for(session.chat.undo())}" and what followed. /redo brings it back.')


def _redo(session: Session, _: str) -> None:
    shown = len(session.conversation.messages)
    session.chat.redo()
    session.recap(session.conversation.messages[shown:])


def _version(session: Session, argument: str) -> None:
    conversation = session.conversation
    forks = {
        str(place): versions
        for place, message in enumerate(conversation.messages, 1)
        if len(versions := conversation.children(message.parent)) > 1
    }
    if not forks:
        raise InputError("No message that is shown has another version: /retry and /edit make one.")
    if not argument:
        shown = {message.id for message in conversation.messages}
        rows = {
            f"{'>' if each.id in shown else ' '} {place}.{number}": title_for(each) if each.full_text else ""
            for place, versions in forks.items()
            for number, each in enumerate(versions, 1)
        }
        _print_columns(session, rows)
        session.say(f"/version {max(forks, key=int)}.1 goes to one. For the last message here, /version 1 will do.")
        return
    place, _, number = argument.rpartition(".")
    place = place or max(forks, key=int)
    choices = {str(at): each for at, each in enumerate(forks.get(place, ()), 1)}
    if number not in choices:
        raise InputError(f"There is no version {argument}: /version lists them.")
    session.chat.show(choices[number].id)
    session.recap(session.conversation.messages[int(place) - 1 :])


def _default(session: Session, _: str) -> None:
    system, temperature = session.conversation.system, session.conversation.options.get("temperature")
    set_defaults(system, temperature)
    described = "the model's own temperature" if temperature is None else f"a temperature of {temperature}"
    session.say(f"New chats will start with {'this' if system else 'no'} system prompt and {described}.")


def _system(session: Session, text: str) -> None:
    if text:
        session.chat.change(system="" if text == "none" else text)
    session.say(f"System prompt: {session.conversation.system or 'none'}")


def _model(session: Session, ref: str) -> None:
    if ref:
        session.switch_model(" ".join(_paths(ref)))
    session.say(f"Model: {session.model.name}, with a context of {session.model.context_length:,} tokens.")


def _file(session: Session, argument: str) -> None:
    if argument == "none":
        session.attachments = []
    else:
        session.attachments += [Attachment(path.rpartition("/")[2], read_text_file(path)) for path in _paths(argument)]
    files = ", ".join(f"{file.name} ({len(file.text):,} characters)" for file in session.attachments)
    session.say(f"Your next message will include {files}. /file none drops them." if files else "No file is attached.")


def _paths(argument: str) -> list[str]:
    """A completed path stands as it is; files dragged to the window arrive quoted as for a shell."""
    if not local_path(argument):
        with suppress(ValueError):
            return shlex.split(argument)
    return [argument]


def _complete_path(_: Session, typed: str) -> Iterator[str]:
    for path in PathCompleter(expanduser=True).get_completions(Document(typed), CompleteEvent()):
        yield typed + path.text + "/" * path.display_text.endswith("/")


def _complete_model(session: Session, typed: str) -> Iterable[str]:
    return _complete_path(session, typed) if typed.startswith(("/", "~", ".")) else session.complete_model(typed)


def _set(session: Session, argument: str) -> None:
    name, _, value = re.sub(r"\s*=\s*|\s+", " ", argument, count=1).partition(" ")
    name = name.lstrip("-").replace("-", "_")
    name = NAMES.get(name, name)
    if name and name not in _SETTINGS:
        raise InputError(f"There is no setting called {name}: /set lists them.")
    if value:
        session.chat.change(options={name: None if value == "default" else _setting(name, value)})
    _print_columns(session, {each: _describe_setting(session, each) for each in ([name] if name else _SETTINGS)})


def _setting(name: str, text: str) -> Any:
    if name in _SWITCHES:
        if text not in ("on", "off"):
            raise InputError(f"{name} is on, off or default.")
        return text == "on"
    value: Any = text
    with suppress(ValueError, RecursionError):
        value = json.loads(re.sub(r"^\.", "0.", text))
    if value is None or (name == "stop" and not isinstance(value, str | list)):
        value = text
    return read_options({name: value}).get(name) if name in SETTINGS else getattr(ChatOptions(**{name: value}), name)


def _describe_setting(session: Session, name: str) -> str:
    options = session.conversation.options
    value = options.get(name, getattr(session.model.defaults, name, None))
    if value in (None, ()):
        return "default"
    shown = ("on" if value else "off") if isinstance(value, bool) else json.dumps(value)
    return shown if name in options else f"{shown} (default)"


def _stats(session: Session, _: str) -> None:
    stats = next((message.stats for message in reversed(session.conversation.messages) if message.stats), None)
    if stats is None:
        raise InputError("There are no figures until there is a reply.")
    used = f"Context: {stats.prompt_tokens + stats.reply_tokens:,} of {session.model.context_length:,} tokens."
    session.say(f"{describe_stats(stats, session.peak_memory)} {used}".replace(". ", ".\n"))


def _exit(session: Session, _: str) -> None:
    raise EOFError


_COMMANDS = {
    "help": _Command(_help, "Show the commands and keys"),
    "new": _Command(_new, "Start a new conversation with the same settings"),
    "retry": _Command(lambda session, _: session.answer(session.chat.retry()), "Get another version of the reply"),
    "edit": _Command(_edit, "Reword your last message, as a new version", "[TEXT]"),
    "undo": _Command(_undo, "Take back your last message and its reply"),
    "redo": _Command(_redo, "Bring back what was taken back"),
    "version": _Command(_version, "List the versions, or go to one", "[N]"),
    "system": _Command(_system, "Show or set the system prompt", "[TEXT|none]"),
    "model": _Command(_model, "Show or switch the model", "[MODEL]", _complete_model),
    "file": _Command(_file, "Attach text files to the next message", "[PATH...|none]", _complete_path),
    "set": _Command(
        _set,
        "Show or change settings, as in /set temp 0.2",
        "[NAME VALUE]",
        lambda _, typed: [name for name in _SETTINGS if name.startswith(typed)],
    ),
    "default": _Command(_default, "Start new chats with this system prompt and temperature"),
    "stats": _Command(_stats, "Show the last reply's speed, and the context used"),
    "exit": _Command(_exit, "Leave"),
}
