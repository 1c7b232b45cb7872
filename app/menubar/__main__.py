"""`mlx-run menubar` for launchd, which has no PATH to find the command on."""

import sys

from mlx_run.app.cli import run

if __name__ == "__main__":
    sys.exit(run(["menubar", *sys.argv[1:]]))
