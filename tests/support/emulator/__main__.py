"""Runs a script as on a Mac, with Metal in the emulator: `python -m support.emulator SCRIPT [ARGUMENT...]`."""

import runpy
import sys
import tempfile
from pathlib import Path

import pytest
from support.emulator import Emulator
from support.metal import choose_metal, emulate, replay_lazily

with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
    emulator = Emulator(Path(folder))
    del sys.argv[0]
    with emulate(emulator, patch):
        choose_metal(patch)
        replay_lazily(emulator, patch)
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            print(
                f"emulated {emulator.launches.total()} launches of {len(emulator.programs)} programs", file=sys.stderr
            )
