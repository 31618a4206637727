"""The storage backend for a file system: a mounted volume or a local folder."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from rljob.storage.backend import CHUNK_BYTES, Bytes, Checksum, Fence, Hasher, IsSuperseded, StorageError
from rljob.storage.ownership import is_partial, partial_name
from rljob_api.reasons import Reason


class VolumeBackend:
    """A `StorageBackend` that writes each file or folder under a temporary name, and then renames it into place."""

    supports_rename = True

    def __init__(self, location: str, fence: Fence) -> None:
        self.location = location
        self._root = Path(location)
        self._fence = fence

    def names(self, folder: str = "") -> list[str]:
        with translate_errors(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self._root / folder))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        with translate_errors():
            files = (path for path in (self._root / folder).rglob("*") if path.is_file())
            return {str(path.relative_to(self._root / folder)): path.stat().st_size for path in files}

    def read(self, name: str) -> Iterator[bytes]:
        path = self._root / name
        with translate_errors():
            if not path.is_file():
                raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
            with path.open("rb") as file:
                # `read` allocates the whole requested size first, even for a small file.
                chunk_size = min(os.fstat(file.fileno()).st_size + 1, CHUNK_BYTES)
                while chunk := file.read(chunk_size):
                    yield chunk

    def read_range(self, name: str, start: int, size: int) -> bytearray:
        content = bytearray(size)
        # An unbuffered file reads nothing ahead, but may return less than was asked for.
        with translate_errors(), (self._root / name).open("rb", buffering=0) as file:
            file.seek(start)
            filled = 0
            while count := file.readinto(memoryview(content)[filled:]):
                filled += count
        del content[filled:]
        return content

    def write(self, name: str, chunks: Iterable[Bytes]) -> Checksum:
        hasher = Hasher()
        partial = self._new_partial_path()
        with translate_errors():
            self._root.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(hasher.pass_through(chunks))
                    file.flush()
                    os.fsync(file.fileno())
                self._commit(partial, self._root / name)
            finally:
                partial.unlink(missing_ok=True)
        return hasher.checksum

    def create_if_absent(self, name: str, content: bytes) -> None:
        path = self._root / name
        with translate_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
                try:
                    os.write(descriptor, content)
                except OSError:
                    path.unlink()
                    raise
                finally:
                    os.close(descriptor)

    def remove(self, name: str) -> None:
        path = self._root / name
        with translate_errors(), contextlib.suppress(FileNotFoundError):
            # A folder is renamed first, so that it disappears atomically. A draft is not: renaming may need free
            # space, and a draft is often removed because the volume is full.
            if path.is_dir() and not is_partial(name):
                path = path.rename(self._new_partial_path())
            _remove(path)

    def create_draft(self, folder: str, is_superseded: IsSuperseded | None = None) -> str:
        with translate_errors():
            draft = self._new_partial_path()
            draft.mkdir(parents=True)
        return draft.name

    def publish_draft(self, draft: str, folder: str, is_superseded: IsSuperseded | None = None) -> None:
        draft_path = self._root / draft
        final_path = self._root / folder
        with translate_errors():
            if is_superseded:
                self._fence()
                _link_kept_files(final_path, draft_path, is_superseded)
            _fsync_folder(draft_path)
            # The old folder is moved into a partial one. A later attempt would have removed that, so this rename is
            # fenced in the same way as the one in `_commit`.
            trash = self._new_partial_path()
            trash.mkdir()
            try:
                self._fence()
                with contextlib.suppress(FileNotFoundError):
                    final_path.rename(trash / "old")
                self._commit(draft_path, final_path)
                _fsync_folder(final_path.parent)
            finally:
                _remove(trash)

    def remove_partial_writes(self, fence: Fence) -> None:
        partials = [self._root / name for name in self.names() if is_partial(name)]
        fence()
        for path in partials:
            _remove(path)

    def free_bytes(self) -> int | None:
        total, _, free = shutil.disk_usage(self._root)
        return free if total else None  # Some network file systems report a size of 0.

    def _new_partial_path(self) -> Path:
        return self._root / partial_name()

    def _commit(self, partial: Path, path: Path) -> None:
        """Renames a partial file or folder into place, unless a later attempt has taken the run folder over.

        A later attempt first claims the folder, and then removes all partial writes. So either the fence raises, or
        there is nothing left to rename.
        """
        self._fence()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.replace(path)
        except FileNotFoundError:
            self._fence()
            raise


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Converts the OSError of a full or failing volume to a `StorageError`, which can be retried."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = "The run's volume is full. Free some space, or enlarge it."
            raise StorageError(Reason.STORAGE_FULL, message, final=False) from error
        if error.errno in (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT):
            message = f"The run's volume fails: {error.strerror}."
            raise StorageError(Reason.STORAGE_UNREACHABLE, message, final=False) from error
        raise


def _link_kept_files(old_folder: Path, draft: Path, is_superseded: IsSuperseded) -> None:
    """Hard-links the old files that stay into the draft. If they were moved, removing the draft would lose them."""
    for path in sorted(old_folder.rglob("*")):
        name = str(path.relative_to(old_folder))
        target = draft / name
        if is_superseded(name) or os.path.lexists(target):
            continue
        if path.is_dir() and not path.is_symlink():
            target.mkdir()
            continue
        try:
            os.link(path, target, follow_symlinks=False)
        except OSError:  # Some file systems have no hard links.
            _copy_or_clean_up(path, target)


def _copy_or_clean_up(path: Path, target: Path) -> None:
    try:
        shutil.copy2(path, target, follow_symlinks=False)
    except OSError:
        target.unlink(missing_ok=True)  # A retry would mistake a partial copy for a complete one.
        raise


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot fsync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
