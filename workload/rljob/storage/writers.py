"""Write the small files that every step changes: at once to a volume, and beside training to a bucket."""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

from rljob.storage import volume
from rljob.storage.backend import PIECE_BYTES, Fence, StorageBackend
from rljob.storage.retry import RetryPolicy

MOST_WAITING_BYTES = 128 * 2**20
PAUSE_SECONDS, LOG_BYTES_A_SECOND = 2.0, 2**19


class SyncWriter:
    def __init__(self, place: StorageBackend, patience: RetryPolicy, fence: Fence) -> None:
        self._place, self._patience, self._fence = place, patience, fence
        self._logs: dict[str, tuple[int, int]] = {}

    def put(self, name: str, content: bytes) -> None:
        self._patience(self._place.write, name, [content])

    def remove(self, name: str) -> None:
        self._patience(self._fence)
        self._patience(self._place.remove, name)

    def start_log(self, name: str, lines: Callable[[], Iterable[bytes]]) -> None:
        """As a new file, which is kept open. So an old attempt's lines go to one that no longer has a name."""
        size = self._patience(lambda: self._place.write(name, lines())).bytes
        self._logs[name] = os.open(os.path.join(self._place.location, name), os.O_WRONLY), size
        weakref.finalize(self, os.close, self._logs[name][0])

    def add(self, name: str, line: bytes) -> None:
        def write() -> None:
            self._fence()
            with volume.explained():
                done = 0
                while done < len(line):
                    done += os.pwrite(descriptor, line[done:], size + done)
                os.fsync(descriptor)

        descriptor, size = self._logs[name]
        self._patience(write)
        self._logs[name] = descriptor, size + len(line)

    def flush(self) -> None:
        """Nothing waits."""


class BackgroundWriter:
    """A bucket cannot append, and is slow to answer. So logs are kept here, and a thread uploads what has changed."""

    def __init__(self, place: StorageBackend, patience: RetryPolicy, fence: Fence) -> None:
        self._place, self._patience, self._fence = place, patience, fence
        self._logs: dict[str, IO[bytes]] = {}
        self._waiting: dict[str, Callable[[], object]] = {}
        self._waiting_bytes = 0
        self._error: Exception | None = None
        self._changing, self._sending = threading.Lock(), threading.Lock()
        self._thread = threading.Thread(target=self._keep_sending, name="recorder", daemon=True)

    def put(self, name: str, content: bytes) -> None:
        self._queue(name, partial(self._place.write, name, [content]), len(content))

    def remove(self, name: str) -> None:
        def remove() -> None:
            self._fence()
            self._place.remove(name)

        self._queue(name, remove)

    def start_log(self, name: str, lines: Callable[[], Iterable[bytes]]) -> None:
        def fill() -> None:
            file.seek(0)
            file.truncate()
            file.writelines(lines())

        self._logs[name] = file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the attempt)
        self._patience(fill)
        self.add(name, b"")

    def add(self, name: str, line: bytes) -> None:
        (file := self._logs[name]).write(line)
        file.flush()
        size = file.tell()
        self._queue(name, lambda: self._place.write(name, _first(size, file)))

    def flush(self) -> None:
        with self._sending:
            with self._changing:
                work, self._waiting, self._waiting_bytes = self._waiting, {}, 0
            try:
                for action in work.values():
                    self._require_sound()
                    self._patience(action)
            except Exception as error:
                self._error = error
        self._require_sound()

    def _queue(self, name: str, action: Callable[[], object], size: int = 0) -> None:
        self._require_sound()
        with self._changing:
            # In the order of their last change, so that the status never tells of more than the logs hold.
            self._waiting.pop(name, None)
            self._waiting[name] = action
            self._waiting_bytes += size
            if not self._thread.ident:
                self._thread.start()
        if self._waiting_bytes > MOST_WAITING_BYTES:
            self.flush()

    def _require_sound(self) -> None:
        if self._error:
            raise self._error

    def _keep_sending(self) -> None:
        while not self._error:
            sizes = sum(os.fstat(file.fileno()).st_size for file in list(self._logs.values()))
            time.sleep(PAUSE_SECONDS + sizes / LOG_BYTES_A_SECOND)
            try:
                self.flush()
            except Exception:  # It is kept, for whoever writes next.
                return


def _first(size: int, file: IO[bytes]) -> Iterator[bytes]:
    for start in range(0, size, PIECE_BYTES):
        yield os.pread(file.fileno(), min(PIECE_BYTES, size - start), start)
