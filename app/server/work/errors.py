"""Why the worker may not answer."""

from mlx_run.errors import Error


class BusyError(Error):
    """The queue is full."""


class UnavailableError(Error):
    """The server is starting or stopping."""


class InternalError(Error):
    """Stands for a fault whose own message is not for clients: it may hold paths, or another client's text."""

    def __init__(self) -> None:
        super().__init__("The server failed on this request. Its standard error has the details.")
