"""What a server is started with. The command line reads its defaults here, so nothing heavy is imported."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

KEEPER = "--keep"


@dataclass(frozen=True)
class ServerSettings:
    model: str | None = None
    """Loaded at the start, and used when a request names no model that is installed."""
    host: str = "127.0.0.1"
    port: int = 8080
    """0 picks a free port."""
    api_key: str | None = None
    dtype: str | None = None
    context: int | None = None
    """For a model other than `model`, an upper limit."""
    quantize: int | None = None
    """For `model` alone, as are the next two: none may befall a model that a request names."""
    draft_model: str | None = None
    force: bool = False
    parallel: int = 8
    """Requests that are answered at once."""
    queue: int = 64
    """Requests that may wait."""
    idle_seconds: float = 600.0
    """How long an unused model stays loaded. 0 is for ever."""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """The APIs' options, where a request gives none."""
    origins: Sequence[str] = ()
    """Other web pages that may use the APIs."""
    hosts: Sequence[str] = ()
    """Other names that this machine goes by."""
    role: str = "serve"
    """What `mlx-run ps` calls the process."""

    def keywords(self) -> dict[str, Any]:
        """For loading `model`."""
        return {name: getattr(self, name) for name in ("dtype", "context", "quantize", "draft_model", "force")}
