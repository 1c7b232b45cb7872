"""One model across several machines, on MLX's ring."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx_run.app.cluster.link import Link


def launched() -> bool:
    """Whether this process is a rank that `mlx.launch` started."""
    return "MLX_RANK" in os.environ


def connect() -> "Link | None":
    """The link to the other ranks, if there are any. For a single host, the launcher writes an empty host file."""
    hostfile = launched() and os.environ.get("MLX_HOSTFILE")
    if not hostfile or not Path(hostfile).read_bytes().strip():
        return None
    from mlx_run.app.cluster.link import Link

    return Link()
