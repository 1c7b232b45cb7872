"""A line that is read without typer means what it would mean to typer."""

import functools
from importlib import import_module
from inspect import signature

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlx_run.app.cli.dispatch import dispatch
from mlx_run.app.cli.plain import plain_call

COMMANDS = {name: import_module(f"mlx_run.app.cli.{name}") for name in ("prompt", "infill")}
PARAMETERS = [
    each for name, module in COMMANDS.items() for each in signature(getattr(module, name)).parameters.values()
]
FLAGS = sorted({flag for each in PARAMETERS for flag in each.annotation.__metadata__[0].flags})
VALUES = [
    "1",
    "-1",
    "007",
    "0.5",
    "1e3",
    "float16",
    "two words",
    " a ",
    "",
    "-",
    "--",
    "-n",
    "\udcff",
    "models",
    "infill",
]
OPTION = st.tuples(st.sampled_from(FLAGS), st.sampled_from(VALUES[:4]) | st.sampled_from(VALUES))
LINES = st.lists(OPTION | st.tuples(st.sampled_from([*VALUES, "prompt", "-n1", "--temp=1"])), min_size=1, max_size=3)


@settings(max_examples=150)
@given(LINES)
@example([("Why?",), ("--stop", "a"), ("--stop", "-b"), ("-c", "0"), ("--temp", "1"), ("--no-draft",), ("So",)])
@example([("infill",), ("--prefix", "a"), ("--dtype", "float16"), ("--local",)])
def test_both_readings_agree(groups):
    line, calls = [word for group in groups for word in group], []
    with pytest.MonkeyPatch.context() as patch:
        for name, module in COMMANDS.items():
            record = functools.wraps(getattr(module, name))(lambda name=name, **values: calls.append((name, values)))
            patch.setattr(module, name, record)
        call = plain_call(line)
        assert call or len(groups) <= 3
        if call:
            call()
            assert dispatch(line) == 0
            assert repr(sorted(calls[0][1].items())) == repr(sorted(calls[1][1].items())) and calls[0][0] == calls[1][0]
