"""Writers for the small files that change at every step: the status, the metrics and the episodes.

`SyncWriter` is used on a volume, and `BackgroundWriter` in a bucket. Both have the same methods.
A *log* here is any file that grows by appending, such as metrics.jsonl or a TensorBoard event file.
"""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import IO, TypeVar

from rljob.storage import volume
from rljob.storage.backend import CHUNK_BYTES, Fence, StorageBackend
from rljob.storage.retry import RetryPolicy

# Once more than this is waiting to be uploaded, a write blocks until the queue is flushed.
MAX_PENDING_BYTES = 128 * 2**20
MIN_UPLOAD_INTERVAL_SECONDS = 2.0
# A log is uploaded whole each time, so the interval grows with the logs' size to stay under this average rate.
MAX_LOG_BYTES_PER_SECOND = 2**19
CONCURRENT_FILES = 16
T = TypeVar("T")


def for_each_file(operation: Callable[[str], T], names: Iterable[str], retry_policy: RetryPolicy) -> list[T]:
    """Runs an operation on many small files at once, as each mostly waits for the storage. Returns its results."""
    with ThreadPoolExecutor(CONCURRENT_FILES, "files") as pool:
        return list(pool.map(lambda name: retry_policy(operation, name), names))


class SyncWriter:
    """Writes to a volume, and returns only once the data is stored."""

    def __init__(self, backend: StorageBackend, retry_policy: RetryPolicy, fence: Fence) -> None:
        self._backend = backend
        self._with_retries = retry_policy
        self._fence = fence
        self._logs: dict[str, tuple[int, int]] = {}
        """The file descriptor and the size of each open log."""

    def put(self, name: str, content: bytes) -> None:
        """Creates or replaces a file."""
        self._with_retries(self._backend.write, name, [content])

    def remove(self, name: str) -> None:
        self._with_retries(self._fence)
        self._with_retries(self._backend.remove, name)

    def put_all(self, files: Mapping[str, bytes]) -> None:
        """Creates or replaces many files, in any order."""
        for_each_file(lambda name: self._backend.write(name, [files[name]]), files, self._with_retries)

    def remove_all(self, names: Collection[str]) -> None:
        if names:
            self._with_retries(self._fence)
            for_each_file(self._backend.remove, names, self._with_retries)

    def start_log(self, name: str, initial_lines: Callable[[], Iterable[bytes]]) -> None:
        """Replaces a log with a new file that holds `initial_lines()`, and keeps it open for `append`.

        An old attempt that still runs then appends to the replaced file, which has been unlinked.
        """
        size = self._with_retries(lambda: self._backend.write(name, initial_lines())).bytes
        descriptor = os.open(os.path.join(self._backend.location, name), os.O_WRONLY)
        self._logs[name] = (descriptor, size)
        weakref.finalize(self, os.close, descriptor)

    def append(self, name: str, line: bytes) -> None:
        """Appends to a log that `start_log` has opened. It writes at a fixed offset, so a retry adds no duplicate."""
        descriptor, size = self._logs[name]

        def write() -> None:
            self._fence()
            with volume.translate_errors():
                written = 0
                while written < len(line):
                    written += os.pwrite(descriptor, line[written:], size + written)
                os.fsync(descriptor)

        self._with_retries(write)
        self._logs[name] = (descriptor, size + len(line))

    def flush(self) -> None:
        """Does nothing, because no write is ever pending."""


class BackgroundWriter:
    """Queues writes to a bucket, and uploads them on a background thread while training continues.

    A bucket has high latency and cannot append. So each log is kept in a local temporary file, and is uploaded whole
    when it has changed. After an upload has failed for good, every later call raises its error.
    """

    def __init__(self, backend: StorageBackend, retry_policy: RetryPolicy, fence: Fence) -> None:
        self._backend = backend
        self._with_retries = retry_policy
        self._fence = fence
        # `flush` retries a whole batch of files.
        self._direct = SyncWriter(backend, RetryPolicy(), fence)
        self._logs: dict[str, IO[bytes]] = {}
        self._pending: dict[object, Callable[[], object]] = {}
        """The latest queued operation on each file, by its name, and those on batches of files."""
        self._pending_bytes = 0
        self._error: Exception | None = None
        self._queue_lock = threading.Lock()
        self._flush_lock = threading.Lock()
        self._thread = threading.Thread(target=self._flush_periodically, name="recorder", daemon=True)

    def put(self, name: str, content: bytes) -> None:
        """Queues the creation or replacement of a file."""
        self._enqueue(name, partial(self._backend.write, name, [content]), len(content))

    def remove(self, name: str) -> None:
        def fenced_remove() -> None:
            self._fence()
            self._backend.remove(name)

        self._enqueue(name, fenced_remove)

    def put_all(self, files: Mapping[str, bytes]) -> None:
        """Queues the creation or replacement of many files, in any order."""
        if files:
            operation = partial(self._direct.put_all, files)
            self._enqueue(object(), operation, sum(map(len, files.values())))

    def remove_all(self, names: Collection[str]) -> None:
        if names:
            self._enqueue(object(), partial(self._direct.remove_all, names))

    def start_log(self, name: str, initial_lines: Callable[[], Iterable[bytes]]) -> None:
        """Starts a log's local file with `initial_lines()`, and queues its upload."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it stays open for the whole attempt)

        def fill() -> None:
            file.seek(0)
            file.truncate()
            file.writelines(initial_lines())

        self._logs[name] = file
        self._with_retries(fill)
        self.append(name, b"")

    def append(self, name: str, line: bytes) -> None:
        """Appends to a log that `start_log` has opened, and queues its upload."""
        file = self._logs[name]
        file.write(line)
        file.flush()
        size = file.tell()
        self._enqueue(name, lambda: self._backend.write(name, _read_prefix(file, size)))

    def flush(self) -> None:
        """Runs all queued operations on the calling thread."""
        with self._flush_lock:
            with self._queue_lock:
                operations = self._pending
                self._pending = {}
                self._pending_bytes = 0
            try:
                for operation in operations.values():
                    self._raise_if_failed()
                    self._with_retries(operation)
            except Exception as error:
                self._error = error
        self._raise_if_failed()

    def _enqueue(self, name: object, operation: Callable[[], object], size: int = 0) -> None:
        self._raise_if_failed()
        with self._queue_lock:
            # Files are uploaded in the order of their last change, so the stored status is never ahead of the logs.
            self._pending.pop(name, None)
            self._pending[name] = operation
            self._pending_bytes += size
            if not self._thread.ident:
                self._thread.start()
        if self._pending_bytes > MAX_PENDING_BYTES:
            self.flush()

    def _raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def _flush_periodically(self) -> None:
        while not self._error:
            log_bytes = sum(os.fstat(file.fileno()).st_size for file in list(self._logs.values()))
            time.sleep(MIN_UPLOAD_INTERVAL_SECONDS + log_bytes / MAX_LOG_BYTES_PER_SECOND)
            try:
                self.flush()
            except Exception:  # `flush` has stored the error, and the next write raises it.
                return


def _read_prefix(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Yields the first `size` bytes of a file in chunks, without moving the position at which it is appended to."""
    for start in range(0, size, CHUNK_BYTES):
        yield os.pread(file.fileno(), min(CHUNK_BYTES, size - start), start)
