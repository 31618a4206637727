"""What a run needs of the place where it is stored. Names are relative to the run's folder."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, Self

from rljob_api.base import Record
from rljob_api.errors import Failure

PIECE_BYTES = 16 * 2**20
PARTIAL = ".partial-"
Bytes = bytes | memoryview
# Raises if the writer has lost its right to write. It is called at the last moment before anything becomes visible.
Fence = Callable[[], None]
# Says whether a file goes when its folder is written again. It is given the file's name within that folder.
Superseded = Callable[[str], bool]


class StorageError(Failure):
    """The storage fails now, and may work again."""


class Checksum(Record):
    bytes: int
    sha256: str

    @classmethod
    def of(cls, pieces: Iterable[Bytes]) -> "Checksum":
        tally = Hasher()
        for _ in tally.over(pieces):
            pass
        return tally.checksum


class Hasher:
    def __init__(self) -> None:
        self._digest, self._size = hashlib.sha256(), 0

    def over(self, pieces: Iterable[Bytes]) -> Iterator[Bytes]:
        for piece in pieces:
            self._digest.update(piece)
            self._size += len(piece)
            yield piece

    @property
    def checksum(self) -> Checksum:
        return Checksum(bytes=self._size, sha256=self._digest.hexdigest())


class StorageBackend(Protocol):
    """Every method may raise StorageTrouble, and may then be called again."""

    location: str
    renames: bool
    """Whether a folder appears all at once. Where it does not, only its last file shows that it is whole."""

    def names(self, folder: str = "") -> list[str]:
        """Of what is directly in it, in order."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file under it."""

    def read(self, name: str) -> Iterator[bytes]:
        """Raises FileNotFoundError when the first piece is asked for."""

    def write(self, name: str, pieces: Iterable[Bytes]) -> Checksum:
        """The file is whole or absent, also after a power cut."""

    def create(self, name: str, content: bytes) -> None:
        """Does nothing if the file exists."""

    def remove(self, name: str) -> None:
        """A file, or a folder with all that is in it."""

    def draft(self, folder: str, superseded: Superseded | None = None) -> str:
        """A folder to fill, which `finish` puts in that one's place. By default all its files are superseded."""

    def finish(self, draft: str, folder: str, superseded: Superseded | None = None) -> None:
        """Older files stay unless they are superseded, or the draft has their name."""

    def sweep(self, fence: Fence) -> None:
        """Removes what writes had begun before the fence, so that those which are still under way fail."""

    def room(self) -> int | None:
        """Free bytes, if that is known."""


@dataclass(frozen=True)
class File:
    """One that is yet to be written."""

    name: str
    size: int
    write: Callable[[StorageBackend, str], Checksum]

    @classmethod
    def of(cls, name: str, content: bytes) -> Self:
        return cls(name, len(content), lambda place, path: place.write(path, [content]))


def open_place(location: str, fence: Fence = lambda: None) -> StorageBackend:
    if location.startswith("s3://"):
        from rljob.storage.bucket import Bucket

        return Bucket(location, fence)
    from rljob.storage.volume import Volume

    return Volume(location, fence)


def content_of(place: StorageBackend, name: str) -> bytes:
    return b"".join(place.read(name))


def lines_of(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """With their ends. A last one that was cut short is left out."""
    rest = b""
    for piece in pieces:
        *whole, rest = (rest + piece).split(b"\n")
        yield from (line + b"\n" for line in whole)
