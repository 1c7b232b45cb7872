"""`mlx-run prompt`: one question, one reply."""

import json
import re
import sys
from typing import Annotated, Any

from mlx_run.app.cli.declared import Argument, Option
from mlx_run.app.cli.options import Loading, NoThinkOption, Sampling, StatsOption, SystemOption, with_groups
from mlx_run.app.cli.sharing import Sharing
from mlx_run.app.console.output import has_input, progress_bar
from mlx_run.app.console.replies import write_reply
from mlx_run.app.system.plaintext import argument_text, read_text, read_text_file
from mlx_run.errors import InputError

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}


@with_groups
def prompt(
    *,
    text: Annotated[list[str] | None, Argument(metavar="TEXT", help="The prompt. Piped text goes before it.")] = None,
    loading: Loading,
    flagged: Annotated[str | None, Option("-p", "--prompt", metavar="TEXT", help="The prompt, as an option.")] = None,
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

    if raw and (system is not None or no_think):
        raise InputError("--system and --no-think need the chat template, which --raw leaves out: drop one of them.")
    options = sampling.options()
    if "stop" in options:
        options["stop"] = [read(stop, "--stop") for stop in options["stop"]]
    if schema is not None or as_json:
        options["schema"] = {"type": "object"} if schema is None else _read_schema(schema)
    messages = [{"role": "system", "content": read(system, "The system prompt")}] if system is not None else []
    words = ([] if flagged is None else [flagged]) + (text or [])
    question = _after_piped_text(read(" ".join(words), "The prompt"))
    messages.append({"role": "user", "content": question})

    model = sharing.open(loading)
    with progress_bar() as progress:
        if raw:
            stream = model.stream(question, progress=progress, **options)
        else:
            stream = model.stream_chat(messages, think=False if no_think else None, progress=progress, **options)
        with stream:
            write_reply(stream, stream.reply, max_tokens=options.get("max_tokens"), stats=stats)


def _after_piped_text(typed: str) -> str:
    piped = read_text(sys.stdin.buffer, "Standard input") if has_input() and not sys.stdin.isatty() else ""
    if not (piped or typed):
        raise InputError('There is no prompt: give one, as in `mlx-run "Why is the sky blue?"`, or pipe text in.')
    return piped.rstrip("\n") + "\n\n" + typed if piped and typed else piped or typed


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
