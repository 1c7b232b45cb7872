"""The process that runs chat templates: a line of JSON in, a line of JSON out, until its input closes.

It imports nothing from mlx_run, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment


class RefusalError(Exception):
    """The template called raise_exception."""


class GenerationTags(Extension):
    """`{% generation %}` marks the assistant's words for training; here it only renders them."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: object) -> NoReturn:
    raise RefusalError(message)


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML and sorts keys, which is not what models were trained on."""
    value = list(value) if isinstance(value, Iterator) else value  # what `map` gives
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


# A template may change lists and dicts, as Kimi's does: each request brings copies of its own.
ENVIRONMENT = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTags, loopcontrols])
ENVIRONMENT.filters["tojson"] = tojson
ENVIRONMENT.globals.update(raise_exception=raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


@lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    return ENVIRONMENT.from_string(source)


def answer(source: str, variables: dict[str, Any], characters: int) -> tuple[str, str]:
    """An outcome, and the text or the reason that goes with it."""
    try:
        text = compiled(source).render(variables)
    except RefusalError as refusal:
        return "refused", str(refusal)[:1000]
    except MemoryError:
        return "memory", ""
    except Exception as error:
        return "failed", str(error)[:1000] or type(error).__name__
    return ("text", text) if len(text) <= characters else ("length", "")


def serve() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the parent may have been ignoring it
    for line in sys.stdin.buffer:
        (seconds, memory, characters), request = json.loads(line), sys.stdin.buffer.readline()
        if sys.platform == "linux":  # macOS does not enforce this, so the parent watches too
            with suppress(ValueError):  # a lower limit is in force
                resource.setrlimit(resource.RLIMIT_DATA, (memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
        # Processor time, so a busy machine fails no template. The signal ends the process even inside a C call.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        source, variables = json.loads(request)
        reply = json.dumps(answer(source, variables, characters))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, flush=True)


if __name__ == "__main__":
    serve()
