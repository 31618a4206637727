"""Writes a folder of large files, such as a checkpoint or the export, on background threads."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from rljob.storage import ownership
from rljob.storage.backend import Checksum, PendingFile, StorageError
from rljob.storage.folder import RunFolder
from rljob.storage.layout import CHECKPOINTS_FOLDER


class FolderWriter:
    """Writes the folder at `path` as a draft, and publishes it once it is complete.

    Call `submit` one or more times, and then `finish`, which may be called from another thread.
    """

    def __init__(self, folder: RunFolder, path: str, threads: int = 1) -> None:
        self._folder = folder
        self._path = path
        self._pool = ThreadPoolExecutor(threads, "saving")
        # A checkpoint's path is always new. The export's folder may hold a user's own files, which must stay.
        self._is_superseded = None if path.startswith(f"{CHECKPOINTS_FOLDER}/") else ownership.is_deleted_on_rewrite
        # The draft is created in the background too, because even that may have to wait for the storage.
        self._draft = self._pool.submit(folder.with_retries, folder.backend.create_draft, path, self._is_superseded)
        self._writes: dict[str, Future[Checksum]] = {}

    def submit(self, files: Iterable[PendingFile], max_pending_bytes: float = 0) -> None:
        """Starts to write the files.

        It draws the next file from `files` only while the unwritten ones total at most `max_pending_bytes`, which
        bounds the memory that they hold.
        """
        pending: deque[PendingFile] = deque()
        try:
            for file in files:
                self._writes[file.name] = self._pool.submit(self._write, file)
                pending.append(file)
                while sum(pending_file.size for pending_file in pending) > max_pending_bytes:
                    oldest = pending.popleft()
                    self._writes[oldest.name].result()
        except BaseException:
            self._abort()
            raise

    def finish(self, make_last_file: Callable[[Mapping[str, Checksum]], PendingFile] | None = None) -> None:
        """Waits for all writes, and publishes the folder.

        `make_last_file` receives the checksums of the written files, and returns a file to write after all of them,
        such as a manifest.
        """
        try:
            checksums = {name: write.result() for name, write in self._writes.items()}
            if make_last_file:
                self._write(make_last_file(checksums))
            draft = self._draft.result()
            self._folder.with_retries(self._folder.backend.publish_draft, draft, self._path, self._is_superseded)
        except BaseException:
            self._abort()
            raise
        self._pool.shutdown()

    def _write(self, file: PendingFile) -> Checksum:
        return self._folder.with_retries(file.write, self._folder.backend, f"{self._draft.result()}/{file.name}")

    def _abort(self) -> None:
        """Cancels the remaining writes, and removes the draft if it has a temporary name.

        In a bucket the draft has the final name, which a later attempt may be using by now, so it is left alone.
        """
        self._pool.shutdown(cancel_futures=True)
        with contextlib.suppress(StorageError):
            if self._folder.backend.supports_rename and not self._draft.cancelled() and not self._draft.exception():
                self._folder.backend.remove(self._draft.result())
