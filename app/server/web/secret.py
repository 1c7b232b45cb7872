"""The secret that only the user's own chat page has."""

import os
import secrets
import tempfile
from contextlib import suppress

from mlx_run.errors import Error
from mlx_run.home import home, make_private


def page_secret() -> str:
    """Made once and kept in a file that only the user can read, so that a bookmark outlives the server."""
    path = home() / "page-secret"
    try:
        if not path.exists():
            make_private(home())
            # A link appears whole, and fails if another process was first.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                os.link(draft.name, path)
        secret, shared = path.read_text(errors="replace").strip(), path.stat().st_mode & 0o077
    except OSError as error:
        raise Error(f"Cannot keep the page's secret in {path}: {error.strerror}. Set MLX_RUN_HOME.") from None
    if shared or len(secret) < 32:
        raise Error(f"{path} is damaged or open to other users. Delete it, and a new secret is made.")
    return secret


def page_address(url: str) -> str:
    """The chat page of the server at `url`. Browsers send a fragment to no server and put it in no Referer."""
    return f"{url}/#secret={page_secret()}"
