"""Where mlx-run stores things."""

import os
from pathlib import Path


def home() -> Path:
    """The folder of settings, conversations and compiled kernels. It may not exist yet."""
    return Path(os.environ.get("MLX_RUN_HOME") or "~/.mlx-run").expanduser()
