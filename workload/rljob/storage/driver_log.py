"""Stores the tail of the driver's log in the run folder, because the log of an evicted pod is deleted with it."""

import contextlib
import logging
import threading
from collections import deque

from rljob.storage.backend import StorageBackend
from rljob_api.errors import Failure

FOLDER = "logs"
MAX_BYTES = 2**19
# The logs of this many latest attempts are kept.
KEPT_ATTEMPTS = 100
WRITE_INTERVAL_SECONDS = 20
CLOSE_TIMEOUT_SECONDS = 5


def path_of(attempt: int) -> str:
    """Returns the path of an attempt's log within the run folder."""
    return f"{FOLDER}/attempt-{attempt}.log"


class DriverLogHandler(logging.Handler):
    """A logging handler that keeps the last `MAX_BYTES` of the log, and stores them periodically and when closed.

    It writes on a background thread and ignores storage errors. Only `close` blocks, for `CLOSE_TIMEOUT_SECONDS` at
    most.
    """

    def __init__(self, backend: StorageBackend, attempt: int) -> None:
        super().__init__()
        self._backend = backend
        self._attempt = attempt
        self._entries: deque[bytes] = deque()
        self._size = 0
        self._emitted_count = 0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_periodically, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        entry = f"{self.format(record)}\n".encode(errors="backslashreplace")
        self._entries.append(entry)
        self._size += len(entry)
        self._emitted_count += 1
        while self._size > MAX_BYTES:
            self._size -= len(self._entries.popleft())

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        super().close()

    def _write_periodically(self) -> None:
        if self._attempt > KEPT_ATTEMPTS:
            with contextlib.suppress(OSError, Failure):
                self._backend.remove(path_of(self._attempt - KEPT_ATTEMPTS))
        written_count = 0
        closing = False
        while not closing:
            closing = self._closing.wait(WRITE_INTERVAL_SECONDS)
            emitted_count = self._emitted_count
            if emitted_count != written_count:
                with contextlib.suppress(OSError, Failure):
                    self._backend.write(path_of(self._attempt), [b"".join(self._entries.copy())])
                    written_count = emitted_count
