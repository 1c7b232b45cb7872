"""Starting at login, through a LaunchAgent."""

import os
import plistlib
from collections.abc import Sequence
from pathlib import Path

from mlx_run.app.menubar.launcher import module_command
from mlx_run.home import home, make_private

LABEL = "org.mlx-run.menubar"
# launchd reads no shell profile, and without these the agent would find other models and conversations.
_FOLDER_VARIABLES = ("MLX_RUN_HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "OLLAMA_MODELS")


def agent_path() -> Path:
    return Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"


def enable(arguments: Sequence[str]) -> None:
    """From the next login on, runs `mlx-run menubar` with these arguments. Quit still quits."""
    folders = {name: Path(value).expanduser() for name in _FOLDER_VARIABLES if (value := os.environ.get(name))}
    agent = {
        "Label": LABEL,
        "ProgramArguments": [*module_command("mlx_run.app.menubar"), *arguments],
        "EnvironmentVariables": {name: str(folder.absolute()) for name, folder in folders.items()},
        "RunAtLoad": True,
        "LimitLoadToSessionType": "Aqua",
        "ProcessType": "Interactive",  # Any other kind has its CPU and disk throttled.
        "StandardErrorPath": str(home().absolute() / "menubar.log"),  # Not the output, which holds the page's secret.
    }
    make_private(home())
    agent_path().parent.mkdir(parents=True, exist_ok=True)
    agent_path().write_bytes(plistlib.dumps(agent))
    agent_path().chmod(0o644)  # launchd refuses a file that others may write.


def disable() -> None:
    agent_path().unlink(missing_ok=True)
