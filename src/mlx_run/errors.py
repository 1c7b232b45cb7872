"""The errors that a user can cause. Each message is one line that names the cause and the remedy."""


class Error(Exception):
    """Base of every error that a user can cause."""


class InputError(Error):
    """A prompt, message or option is not valid."""


class ModelNotFoundError(Error):
    """A name leads to no model."""


class ModelFileError(Error):
    """A model's files are damaged, incomplete or not a model."""


class UnsupportedError(Error):
    """A sound model needs something that mlx-run lacks."""


class ContextOverflowError(InputError):
    """The tokens do not fit the context. `tokens` is their count or, of a prompt refused unread, a lower bound."""

    def __init__(self, message: str, tokens: int | None = None, context: int | None = None) -> None:
        super().__init__(message)
        self.tokens, self.context = tokens, context


class MemoryLimitError(Error):
    """Weights or cache would not fit in memory."""


class SchemaError(Error):
    """A finished reply does not fit its schema, or a call that of its strict tool."""


class NumericalError(Error):
    """The model produced logits that are not finite."""
