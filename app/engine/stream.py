"""A reply, piece by piece."""

from collections.abc import Iterator
from typing import Self

from mlx_run.app.engine.job import Job
from mlx_run.app.engine.scheduler import Engine
from mlx_run.app.exchange.reply import Piece, Reply


class Stream(Iterator[Piece]):
    """Iterating runs the model, for this and all its other open streams. Dropping a stream cancels it."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine, self._job = engine, job
        engine.submit(job)

    @property
    def reply(self) -> Reply:
        """Its tokens and stats grow as the stream goes; its text is there at the end."""
        return self._job.reply

    @property
    def done(self) -> bool:
        return self._job.ended and not self._job.pieces and self._job.error is None

    def __next__(self) -> Piece:
        job = self._job
        if job.cancelled:
            self._engine.retire()
        while not (job.ended or job.pieces):
            self._engine.step()
        if job.pieces:
            return job.pieces.popleft()
        self._raise_failure()
        raise StopIteration

    def poll(self) -> list[Piece]:
        """The pieces that are ready, for a caller that runs `Model.step` itself."""
        job = self._job
        if job.cancelled:
            self._engine.retire()
        if not job.pieces:
            self._raise_failure()
        return [job.pieces.popleft() for _ in range(len(job.pieces))]

    def finish(self) -> Reply:
        with self:
            for _ in self:
                pass
        return self.reply

    def cancel(self) -> None:
        """From any thread or a signal handler. Work stops after the current pass."""
        self._job.cancelled = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
        self._engine.retire()

    def __del__(self) -> None:
        self.cancel()

    def _raise_failure(self) -> None:
        error, self._job.error = self._job.error, None
        if error:
            raise error
