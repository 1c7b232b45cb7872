"""The `mlx-run` command."""

import os
import signal
import sys
from pathlib import Path

from mlx_run.app.console.output import print_error
from mlx_run.errors import Error, MemoryLimitError

# In the order of the help page. The command NAME is the function or `typer.Typer` called NAME in the module NAME of
# this package. `--help` imports them all, so each imports what is heavy inside its function.
COMMANDS = (
    "prompt",
    "chat",
    "infill",
    "models",
    "pull",
    "rm",
    "alias",
    "default",
    "inspect",
    "convert",
    "perplexity",
    "bench",
    "history",
    "serve",
    "ps",
    "stop",
    "doctor",
    "menubar",
)


def main() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(encoding="utf-8", errors="replace")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # The hub's hints would break into bars and one-line errors.
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command line and return its exit code. Whatever a user can cause ends in one line, or quietly."""
    try:
        from mlx_run.app.cli.plain import plain_call

        if call := plain_call(arguments):
            call()
            sys.stdout.flush()
            return 0

        from mlx_run.app.cli.dispatch import dispatch

        return dispatch(arguments)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()
        return 128 + signal.SIGPIPE
    except MemoryLimitError as error:
        from mlx_run.app.remote.finding import loaded

        names = ", ".join(model["name"] for model in loaded())
        print_error(f"{error} `mlx-run stop` would unload {names}." if names else str(error))
    except Error as error:
        print_error(str(error))
    except MemoryError:
        print_error("Out of memory. Close other programs, or use a smaller model or context.")
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
        if not error.filename:
            _discard_output()
    return 1


def _discard_output() -> None:
    """Python flushes at exit, and would report the same failure again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
