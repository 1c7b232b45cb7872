"""What the login agent runs: it becomes `mlx-run menubar`, which launchd has no PATH to find."""

import os
import sys

from mlx_run.app.menubar.launcher import module_command

if __name__ == "__main__":
    os.execv(sys.executable, [*module_command("mlx_run"), "menubar", *sys.argv[1:]])
