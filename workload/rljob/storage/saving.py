"""Writes a folder of large files on threads of its own, so that whoever makes them need not wait."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from rljob.storage import ownership
from rljob.storage.backend import Checksum, File, StorageError
from rljob.storage.folder import CHECKPOINTS, RunFolder


class Saving:
    """Call `take`, and then `finish`, which may be on another thread."""

    def __init__(self, folder: RunFolder, path: str, writers: int = 1) -> None:
        self._folder, self._path = folder, path
        self._pool = ThreadPoolExecutor(writers, "saving")
        # A checkpoint's name is new. An export's folder may hold a user's own files.
        self._superseded = None if path.startswith(f"{CHECKPOINTS}/") else ownership.is_superseded
        # Even this may have to wait for the storage.
        self._draft = self._pool.submit(folder.patiently, folder.place.draft, path, self._superseded)
        self._written: dict[str, Future[Checksum]] = {}

    def take(self, files: Iterable[File], room: float = 0) -> None:
        """Asks for another file only while those that are not yet written have at most `room` bytes."""
        waiting: deque[File] = deque()
        try:
            for file in files:
                self._written[file.name] = self._pool.submit(self._write, file)
                waiting.append(file)
                while sum(each.size for each in waiting) > room:
                    self._written[waiting.popleft().name].result()
        except BaseException:
            self._abandon()
            raise

    def finish(self, last: Callable[[Mapping[str, Checksum]], File] | None = None) -> None:
        """`last` makes a file that is written only once all the others are."""
        try:
            checksums = {name: future.result() for name, future in self._written.items()}
            if last:
                self._write(last(checksums))
            self._folder.patiently(self._folder.place.finish, self._draft.result(), self._path, self._superseded)
        except BaseException:
            self._abandon()
            raise
        self._pool.shutdown()

    def _write(self, file: File) -> Checksum:
        return self._folder.patiently(file.write, self._folder.place, f"{self._draft.result()}/{file.name}")

    def _abandon(self) -> None:
        """Where folders cannot be renamed, the draft has the final name, which may by now be a later attempt's."""
        self._pool.shutdown(cancel_futures=True)
        with contextlib.suppress(StorageError):
            if self._folder.place.renames and not self._draft.cancelled() and not self._draft.exception():
                self._folder.place.remove(self._draft.result())
