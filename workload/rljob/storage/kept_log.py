"""Keeps the end of a driver's log in the run's folder, since an evicted pod takes its own log with it."""

import contextlib
import logging
import threading
from collections import deque

from rljob.storage.backend import StorageBackend
from rljob_api.errors import Failure

FOLDER = "logs"
MOST_BYTES, KEPT_ATTEMPTS = 2**19, 100
PAUSE_SECONDS, LAST_WRITE_SECONDS = 20, 5


def name_of(attempt: int) -> str:
    return f"{FOLDER}/attempt-{attempt}.log"


class KeptLog(logging.Handler):
    """A failure to write it holds up nothing."""

    def __init__(self, place: StorageBackend, attempt: int) -> None:
        super().__init__()
        self._place, self._attempt = place, attempt
        self._entries: deque[bytes] = deque()
        self._size = self._count = 0
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._entries.append(entry := f"{self.format(record)}\n".encode(errors="backslashreplace"))
        self._size, self._count = self._size + len(entry), self._count + 1
        while self._size > MOST_BYTES:
            self._size -= len(self._entries.popleft())

    def close(self) -> None:
        self._ending.set()
        self._thread.join(LAST_WRITE_SECONDS)
        super().close()

    def _keep(self) -> None:
        written, last = 0, False
        if self._attempt > KEPT_ATTEMPTS:
            with contextlib.suppress(OSError, Failure):
                self._place.remove(name_of(self._attempt - KEPT_ATTEMPTS))
        while not last:
            last = self._ending.wait(PAUSE_SECONDS)
            if (count := self._count) != written:
                with contextlib.suppress(OSError, Failure):
                    self._place.write(name_of(self._attempt), [b"".join(self._entries.copy())])
                    written = count
