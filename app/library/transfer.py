"""One file from the hub into its cache.

huggingface_hub's own download throws away what it has when its process ends. This one keeps it, and uses that
library's connection, token, locks and layout.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout
from huggingface_hub import constants, errors, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, parse_ratelimit_headers

from mlx_run.errors import Error

_SHA256_DIGITS = 64
_REQUEST_BYTES = 8 * 2**30  # The hub serves no single response of over 50 GB.
_RETRY_PAUSES = (0.2, 1.0, 3.0)
_LONGEST_PAUSE = 30
_DROPPED = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)

Answer = TypeVar("Answer")


class DownloadError(Error):
    """The hub, the network or the disk did not let a download finish."""


def retried(ask: Callable[[], Answer]) -> Answer:
    """The library's own retries leave out `model_info`, and wait in silence for as long as the hub asks."""
    pauses = list(_RETRY_PAUSES)
    while True:
        try:
            return ask()
        except (*_DROPPED, errors.HfHubHTTPError) as error:
            _pause_or_raise(error, pauses)


def asked_pause(error: errors.HfHubHTTPError) -> int | None:
    """How many seconds the hub wants to be left alone. Its rate limit's header is on other answers too."""
    headers = error.response.headers
    if error.response.status_code == 429 and (limit := parse_ratelimit_headers(headers)):
        return limit.reset_in_seconds
    return int(seconds) if (seconds := headers.get("Retry-After", "")).isdecimal() else None


def _pause_or_raise(error: Exception, pauses: list[float]) -> None:
    asked, may_pass = 0, True
    if isinstance(error, errors.HfHubHTTPError):
        status, asked = error.response.status_code, asked_pause(error) or 0
        may_pass = (status in (408, 429) or status >= 500) and asked <= _LONGEST_PAUSE
    if not (may_pass and pauses):
        raise error
    time.sleep(max(pauses.pop(0), asked))


@dataclass(frozen=True)
class Transfer:
    url: str
    size: int
    blob: Path
    """Named by its hash: SHA-256 for a large file."""
    link: Path

    @property
    def _partial(self) -> Path:
        return self.blob.with_suffix(".incomplete")

    def received(self) -> int:
        for path in (self._partial, self.blob):
            with suppress(FileNotFoundError):
                return min(path.stat().st_size, self.size)
        return 0

    def run(self) -> Iterator[int]:
        """Yields the bytes received so far. The file gets its name only once it is whole and checked."""
        repo = self.blob.parent.parent
        lock = FileLock(repo.parent / ".locks" / repo.name / f"{self.blob.name}.lock")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                yield self.received()  # Another process is fetching this file.
        try:
            if not self.blob.exists():
                yield from self._receive()
                self._verify()
                self._partial.replace(self.blob)
            if not self.link.exists():
                self.link.parent.mkdir(parents=True, exist_ok=True)
                self.link.unlink(missing_ok=True)
                self.link.symlink_to(os.path.relpath(self.blob, self.link.parent))
        finally:
            lock.release()
        yield self.size

    def _receive(self) -> Iterator[int]:
        self.blob.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        pauses = list(_RETRY_PAUSES)
        furthest = self.received()
        while (start := self.received()) < self.size:
            yield start  # so that a stalled download can be cancelled between its attempts
            try:
                with suppress(*_DROPPED):
                    yield from self._request(start)
            except errors.HfHubHTTPError as error:
                _pause_or_raise(error, pauses)
                continue
            if self.received() > furthest:
                furthest, pauses = self.received(), list(_RETRY_PAUSES)
            elif pauses:
                time.sleep(pauses.pop(0))
            else:
                raise DownloadError(
                    f"The connection broke at {100 * self.received() // self.size}% of {self.link.name}: "
                    "run the command again, and the download will resume."
                )

    def _request(self, start: int) -> Iterator[int]:
        headers = {**build_hf_headers(library_name="mlx-run"), "Accept-Encoding": "identity"}
        if start or self.size > _REQUEST_BYTES:
            headers["Range"] = f"bytes={start}-{min(start + _REQUEST_BYTES, self.size) - 1}"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", self.url, headers=headers, timeout=timeout, follow_redirects=True) as response:
            hf_raise_for_status(response)
            with self._partial.open("ab" if response.status_code == 206 else "wb") as file:
                for chunk in response.iter_bytes():
                    file.write(chunk)
                    if file.tell() > self.size:
                        break
                    yield file.tell()

    def _verify(self) -> None:
        with self._partial.open("r+b") as file:
            os.fsync(file.fileno())
            sound = self._partial.stat().st_size == self.size and (
                len(self.blob.name) != _SHA256_DIGITS
                or hashlib.file_digest(file, "sha256").hexdigest() == self.blob.name
            )
        if not sound:
            self._partial.unlink()
            raise DownloadError(f"{self.link.name} arrived damaged and was discarded: run the command again.")
