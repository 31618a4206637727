"""A run's folder in a file system."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from rljob.storage.backend import PIECE_BYTES, Bytes, Checksum, Fence, Hasher, StorageError, Superseded
from rljob.storage.ownership import is_partial, partial_name
from rljob_api.reasons import Reason


class Volume:
    renames = True

    def __init__(self, location: str, fence: Fence) -> None:
        self.location, self._root, self._fence = location, Path(location), fence

    def names(self, folder: str = "") -> list[str]:
        with explained(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return sorted(os.listdir(self._root / folder))
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        with explained():
            files = (path for path in (self._root / folder).rglob("*") if path.is_file())
            return {str(path.relative_to(self._root / folder)): path.stat().st_size for path in files}

    def read(self, name: str) -> Iterator[bytes]:
        with explained():
            if not (self._root / name).is_file():
                raise FileNotFoundError(errno.ENOENT, "No such file", str(self._root / name))
            with (self._root / name).open("rb") as file:
                # Asked for more than there is, Python would first reserve all of it.
                size = min(os.fstat(file.fileno()).st_size + 1, PIECE_BYTES)
                while piece := file.read(size):
                    yield piece

    def write(self, name: str, pieces: Iterable[Bytes]) -> Checksum:
        tally, partial = Hasher(), self._partial()
        with explained():
            self._root.mkdir(parents=True, exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(tally.over(pieces))
                    file.flush()
                    os.fsync(file.fileno())
                self._publish(partial, self._root / name)
            finally:
                partial.unlink(missing_ok=True)
        return tally.checksum

    def create(self, name: str, content: bytes) -> None:
        path = self._root / name
        with explained():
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
        with explained(), contextlib.suppress(FileNotFoundError):
            # Renaming may need room, which a draft is often removed to make.
            _remove(path.rename(self._partial()) if path.is_dir() and not is_partial(name) else path)

    def draft(self, folder: str, superseded: Superseded | None = None) -> str:
        with explained():
            (partial := self._partial()).mkdir(parents=True)
        return partial.name

    def finish(self, draft: str, folder: str, superseded: Superseded | None = None) -> None:
        with explained():
            if superseded:
                self._fence()
                _carry_over(self._root / folder, self._root / draft, superseded)
            _sync(self._root / draft)
            # What it replaces goes into a folder that a later attempt would have swept, for the same reason as below.
            (aside := self._partial()).mkdir()
            try:
                self._fence()
                with contextlib.suppress(FileNotFoundError):
                    (self._root / folder).rename(aside / "old")
                self._publish(self._root / draft, self._root / folder)
                _sync((self._root / folder).parent)
            finally:
                _remove(aside)

    def sweep(self, fence: Fence) -> None:
        begun = [self._root / name for name in self.names() if is_partial(name)]
        fence()
        for path in begun:
            _remove(path)

    def room(self) -> int | None:
        total, _, free = shutil.disk_usage(self._root)
        return free if total else None  # Some network file systems report no size at all.

    def _partial(self) -> Path:
        return self._root / partial_name()

    def _publish(self, partial: Path, path: Path) -> None:
        """A later attempt claims and then sweeps. So either the fence stops this, or there is nothing to rename."""
        self._fence()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.replace(path)
        except FileNotFoundError:
            self._fence()
            raise


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = "The run's volume is full. Free some space, or enlarge it."
            raise StorageError(Reason.STORAGE_FULL, message, False) from error
        if error.errno in (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT):
            raise StorageError(
                Reason.STORAGE_UNREACHABLE, f"The run's volume fails: {error.strerror}.", False
            ) from error
        raise


def _carry_over(old: Path, draft: Path, superseded: Superseded) -> None:
    """Links the files that stay into the draft. Moving them would lose them if the draft were swept."""
    for path in sorted(old.rglob("*")):
        name = str(path.relative_to(old))
        target = draft / name
        if superseded(name) or os.path.lexists(target):
            continue
        if path.is_dir() and not path.is_symlink():
            target.mkdir()
            continue
        try:
            os.link(path, target, follow_symlinks=False)
        except OSError:  # Some file systems have no hard links.
            _copy_whole(path, target)


def _copy_whole(path: Path, target: Path) -> None:
    try:
        shutil.copy2(path, target, follow_symlinks=False)
    except OSError:
        target.unlink(missing_ok=True)  # The next try would take it for a whole copy.
        raise


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
