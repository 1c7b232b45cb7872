"""A folder that appears whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_run.app.system.memory import format_bytes
from mlx_run.errors import Error, InputError


def check_free(out: Path) -> None:
    if os.path.lexists(out):
        raise InputError(f"{out} already exists, and convert never overwrites; name a new folder.")


def check_room(folder: Path, needed: int, out: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise Error(
            f"{out} needs {format_bytes(needed)}, but its disk has {format_bytes(free)} free; "
            "make room, or choose another disk."
        )


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder to fill, which then becomes `out`. What a killed run left in it is cleared first."""
    folder = out.with_name(f".{out.name}.converting")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder, out):
            try:
                for leftover in folder.iterdir():
                    leftover.unlink()
                yield folder
                check_free(out)
                folder.rename(out)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    except OSError as error:
        raise Error(f"Cannot write {out}: {error.strerror}. Nothing was kept; mend that and run it again.") from None


@contextmanager
def _locked(folder: Path, out: Path) -> Iterator[None]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another convert is writing {out}; wait for it, or name a new folder.") from None
        check_free(out)  # the folder that we opened may just have become it
        yield
    finally:
        os.close(handle)
