"""The interface that every storage backend implements. All file names are relative to the run folder."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from rljob_api.base import ApiModel
from rljob_api.errors import Failure

# Large files are streamed in chunks of this size.
CHUNK_BYTES = 16 * 2**20
# The name of a temporary file or folder starts with this until it is complete and renamed.
PARTIAL_PREFIX = ".partial-"
Bytes = bytes | memoryview
# A check that raises if a later attempt has taken the run folder over. A backend calls it at the last moment before a
# write becomes visible.
Fence = Callable[[], None]
# A predicate on a file's name within a folder: whether the file is deleted when that folder is written again.
IsSuperseded = Callable[[str], bool]


class StorageError(Failure):
    """A storage operation failed, and may succeed if it is retried."""


class Checksum(ApiModel):
    """The size and SHA-256 digest of a file."""

    bytes: int
    sha256: str

    @classmethod
    def of(cls, chunks: Iterable[Bytes]) -> "Checksum":
        hasher = Hasher()
        for _ in hasher.pass_through(chunks):
            pass
        return hasher.checksum


class Hasher:
    """Computes the checksum of a stream while something else consumes it."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._size = 0

    def pass_through(self, chunks: Iterable[Bytes]) -> Iterator[Bytes]:
        """Yields the chunks unchanged, and adds each to the checksum."""
        for chunk in chunks:
            self._digest.update(chunk)
            self._size += len(chunk)
            yield chunk

    @property
    def checksum(self) -> Checksum:
        return Checksum(bytes=self._size, sha256=self._digest.hexdigest())


class StorageBackend(Protocol):
    """File operations on one run folder. Every method may raise `StorageError`, and is then safe to call again."""

    location: str
    """The run folder's path or s3:// URI."""
    supports_rename: bool
    """Whether a folder can be renamed into place atomically. If not, the file written last marks it complete."""

    def names(self, folder: str = "") -> list[str]:
        """Returns the sorted names of the files and folders directly in `folder`."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Returns the size of every file under `folder`, recursively, keyed by its path relative to `folder`."""

    def read(self, name: str) -> Iterator[bytes]:
        """Yields a file's chunks. For a missing file, requesting the first chunk raises FileNotFoundError."""

    def read_range(self, name: str, start: int, size: int) -> bytearray:
        """Returns `size` bytes of a file from position `start`, or fewer if the file ends before that."""

    def write(self, name: str, chunks: Iterable[Bytes]) -> Checksum:
        """Writes a file atomically: it is either complete or absent, even after a power failure."""

    def create_if_absent(self, name: str, content: bytes) -> None:
        """Creates a file, or does nothing if it exists."""

    def remove(self, name: str) -> None:
        """Removes a file, or a folder with all its contents."""

    def create_draft(self, folder: str, is_superseded: IsSuperseded | None = None) -> str:
        """Starts to replace `folder`, and returns the folder to write the new files to before `publish_draft`.

        Without `is_superseded`, all the old files are superseded.
        """

    def publish_draft(self, draft: str, folder: str, is_superseded: IsSuperseded | None = None) -> None:
        """Moves a draft to `folder`. An old file stays unless it is superseded or the draft has a file of its name."""

    def remove_partial_writes(self, fence: Fence) -> None:
        """Lists the unfinished writes, calls `fence`, and then removes them, so that an earlier attempt's writes fail.

        In that order, an attempt that has itself been replaced cannot remove its successor's writes.
        """

    def free_bytes(self) -> int | None:
        """Returns the free space in bytes, or None if it is unknown."""


@dataclass(frozen=True)
class PendingFile:
    """A file that has not been written yet."""

    name: str
    size: int
    write: Callable[[StorageBackend, str], Checksum]
    """Writes the file to the given backend and path."""

    @classmethod
    def of(cls, name: str, content: bytes) -> Self:
        return cls(name, len(content), lambda backend, path: backend.write(path, [content]))


def read_bytes(backend: StorageBackend, name: str) -> bytes:
    return b"".join(backend.read(name))


def split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits a stream into lines, each with its newline. An unterminated last line is dropped."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from (line + b"\n" for line in lines)
