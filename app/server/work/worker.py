"""The one thread that owns MLX. It keeps several replies open, so that they share each pass over the weights."""

import asyncio
import copy
import logging
import queue
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TypeVar

from mlx_run.app.api.model import Model
from mlx_run.app.server.work.errors import BusyError, InternalError, UnavailableError
from mlx_run.app.server.work.pool import ModelPool, Target
from mlx_run.app.server.work.settings import ServerSettings
from mlx_run.app.server.work.ticket import Ticket, Work
from mlx_run.errors import Error, MemoryLimitError
from mlx_run.progress import Progress, silent

DELIVERY_SECONDS = 0.04
"""The event loop and the client take a core and the GIL from decoding each time they wake, so they wake this rarely."""
STOPPING = "The server is stopping. Start it again, then repeat the request."

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class Worker:
    """`run` is the thread's whole life, and `stop` and `wake` are for anyone. The rest is for event loops."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.pool = settings, ModelPool(settings)
        self._capacity = settings.parallel + settings.queue
        self._tickets: set[Ticket] = set()
        self._helpers = ThreadPoolExecutor(settings.parallel, "opening")
        self._inbox: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._waiting: list[Ticket] = []
        self._running: list[Ticket] = []
        self._next_delivery = 0.0
        self._ready = False
        self._stopping = False

    @property
    def requests(self) -> int:
        """Those being answered and those that wait. A finished reply holds no place, whether or not it is read."""
        return sum(not (ticket.finished or ticket.cancelled) for ticket in list(self._tickets))

    def wanted(self) -> set[Target]:
        return {ticket.target for ticket in list(self._tickets) if not ticket.finished}

    @contextmanager
    def submit(
        self,
        target: Target,
        works: Sequence[Work],
        *,
        live: bool = True,
        is_own: bool = False,
        progress: Progress = silent,
    ) -> Iterator[list[Ticket]]:
        """Queues a request's replies. Each waits for a turn, and for the model, which `progress` follows.

        Leaving cancels them. Unless `live` is set, the pieces may all come at the end.
        One of the user's own commands, which `is_own` marks, is never turned away, and may be told of paths.
        """
        if not is_own and self.requests >= self._capacity:
            raise BusyError(f"The server is busy with {self.requests} requests. Try again in a moment.")
        changed = asyncio.Event()
        tickets = [Ticket(target, work, changed, live=live, is_own=is_own, progress=progress) for work in works]
        self._tickets.update(tickets)
        try:
            for ticket in tickets:
                self._inbox.put(ticket)
            if self._stopping:
                raise UnavailableError(STOPPING)
            yield tickets
        finally:
            for ticket in tickets:
                ticket.cancel()
            self._tickets.difference_update(tickets)

    @asynccontextmanager
    async def generate(
        self, name: str | Target | None, work: Work, *, progress: Progress = silent
    ) -> AsyncIterator[Ticket]:
        """One reply, once its stream is open."""
        with self.submit(await self.find(name), [work], progress=progress) as (ticket,):
            await ticket.wait_for_start()
            yield ticket

    async def call(self, target: Target, function: Callable[[Model], Result]) -> Result:
        """Runs a short function of a model on a helper thread."""
        results: list[Result] = []
        async with self.generate(target, lambda model: results.append(function(model))):
            return results[0]

    def check_ready(self) -> None:
        if not self._ready:
            raise UnavailableError("The server is still loading its model. Try again in a moment.")

    async def find(self, name: str | Target | None, *, or_main: bool = False) -> Target:
        self.check_ready()
        if isinstance(name, Target):
            return name
        return self.pool.known(name) or await asyncio.to_thread(self.pool.find, name, or_main=or_main)

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def wake(self) -> None:
        self._inbox.put(None)

    def run(self, on_ready: Callable[[], None]) -> None:
        """Answers requests on the calling thread until `stop`, an interrupt or an exit."""
        try:
            self._ready = True
            on_ready()
            while not self._stopping:
                self._admit()
                if opened := self._opened():
                    self._advance(opened)
                with _failing([]):
                    self.pool.unload_idle(self._busy())
                ended = [job for job in self._running if job.finished]
                self._running = [job for job in self._running if not job.finished]
                self._receive(wait=not (opened or ended))
        finally:
            self._stopping = True
            self._receive(wait=False)
            for job in self._waiting + self._running:
                job.finish(UnavailableError(STOPPING))
            self._helpers.shutdown(cancel_futures=True)

    def _busy(self) -> set[Target]:
        return {job.target for job in self._running if not job.finished}

    def _receive(self, *, wait: bool) -> None:
        with suppress(queue.Empty):
            while wait or not self._inbox.empty():
                if job := self._inbox.get(timeout=self.pool.seconds_until_idle(self._busy()) if wait else None):
                    self._waiting.append(job)
                wait = False
        for job in self._waiting:
            if job.cancelled:
                job.reply.finish_reason = "cancelled"
                job.finish()
        self._waiting = [job for job in self._waiting if not job.finished]

    def _admit(self) -> None:
        """Starts waiting jobs strictly in order, so that one whose model needs room is not starved."""
        while self._waiting and len(self._running) < self.settings.parallel:
            job = self._waiting[0]
            with _failing([job]):
                model = self.pool.acquire(job.target, self._busy(), job.progress)
                if model is None:
                    return
                self._open(job, model)
                self._running.append(job)
            del self._waiting[0]

    def _open(self, job: Ticket, model: Model) -> None:
        job.opening = self._helpers.submit(job.work, model)
        job.opening.add_done_callback(lambda _: self.wake())

    def _opened(self) -> list[Ticket]:
        for job in self._running:
            if job.opening and job.opening.done():
                with _failing([job]):
                    job.start(self.pool.use(job.target), job.opening.result())
                    job.opening = None
        return [job for job in self._running if not (job.opening or job.finished)]

    def _advance(self, jobs: list[Ticket]) -> None:
        for target in {job.target for job in jobs}:
            with _failing([job for job in jobs if job.target == target]):
                self.pool.use(target).step()
        now = time.monotonic()
        deliver = now >= self._next_delivery
        if deliver:
            self._next_delivery = now + DELIVERY_SECONDS
        for job in jobs:
            if not job.finished:
                with _failing([job]):
                    self._collect(job, deliver=deliver)

    def _collect(self, job: Ticket, *, deliver: bool) -> None:
        try:
            job.collect(deliver=deliver)
        except MemoryLimitError:
            # Its cache lacks room that an idle model may hold. Only a reply that has said nothing can start again.
            if not self.pool.make_room(self._busy()) or job.reply.tokens:
                raise
            self._open(job, self.pool.use(job.target))


@contextmanager
def _failing(jobs: Sequence[Ticket]) -> Iterator[None]:
    """Ends these jobs with whatever goes wrong inside, and carries on."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except Error as error:
        for job in jobs:
            own = copy.copy(error)  # without the traceback, which would keep the model's arrays alive
            own.args = (str(error) if job.is_own else job.target.without_paths(str(error)),)
            job.finish(own)
    except BaseException:  # a panic in a Rust library is no Exception
        log.exception("A request failed")
        for job in jobs:
            job.finish(InternalError())
