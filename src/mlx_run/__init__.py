"""Run GGUF files and Hugging Face checkpoints with MLX."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mlx_run.app.api.loading import load, load_tokenizer
    from mlx_run.app.api.model import Model
    from mlx_run.app.exchange.reply import Piece, Reply
    from mlx_run.errors import Error

__all__ = ["Error", "Model", "Piece", "Reply", "load", "load_tokenizer"]

# Imported on first use, so that `mlx-run --help` does not wait for MLX.
_MODULES = {
    "Error": "errors",
    "Model": "app.api.model",
    "Piece": "app.exchange.reply",
    "Reply": "app.exchange.reply",
    "load": "app.api.loading",
    "load_tokenizer": "app.api.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mlx_run' has no attribute {name!r}")
    return getattr(import_module(f"mlx_run.{_MODULES[name]}"), name)
