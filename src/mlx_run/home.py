"""Where mlx-run stores things."""

import os
from pathlib import Path


def home() -> Path:
    """The folder of settings, conversations and compiled kernels. It may not exist yet."""
    return Path(os.environ.get("MLX_RUN_HOME") or "~/.mlx-run").expanduser()


def make_private(folder: Path) -> Path:
    """Make the home folder, or one inside it, so that only the user can enter either."""
    if folder.parent == home():
        make_private(folder.parent)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file in one step: a reader, or a crash, sees the old contents or the new."""
    import tempfile

    with tempfile.TemporaryDirectory(dir=make_private(path.parent), prefix=".writing-") as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
