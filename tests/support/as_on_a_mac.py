"""Imports the package and collects the tests with the Linux-only packages hidden, as a Mac would.

python tests/support/as_on_a_mac.py
"""

import sys
from importlib import import_module
from pathlib import Path

import pytest

import mlx_run

LINUX_ONLY = {"cpu", "jit"}
NEEDS_A_MAC = {"native"}
PROGRAMS = {"__main__"}

if __name__ == "__main__":
    sys.modules["llvmlite"] = None
    source = Path(mlx_run.__file__).parent
    files = [
        *source.glob("*.py"),
        *(file for layer in ("app", "archs", "quant") for file in (source / layer).rglob("*.py")),
    ]
    for parts in sorted(file.relative_to(source).with_suffix("").parts for file in files):
        if not (LINUX_ONLY | NEEDS_A_MAC | PROGRAMS).intersection(parts):
            import_module(".".join(("mlx_run", *parts)).removesuffix(".__init__"))
    sys.exit(pytest.main(["--collect-only", "-qqq", "-p", "no:cacheprovider"]))
