"""Writes that are whole or absent, also after a power cut."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from rljob_api.base import Record

PARTIAL = ".partial-"


class Checksum(Record):
    bytes: int
    sha256: str


def write(path: Path, pieces: Iterable[bytes]) -> Checksum:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
        file.flush()
        os.fsync(file.fileno())
        return Checksum(bytes=file.tell(), sha256=digest.hexdigest())


def checksum(path: Path) -> Checksum:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return Checksum(bytes=path.stat().st_size, sha256=digest)


def replace(path: Path, text: str) -> None:
    partial = _partial(path.parent)
    write(partial, [text.encode()])
    partial.replace(path)


@contextlib.contextmanager
def whole_folder(path: Path, scratch: Path) -> Iterator[Path]:
    """Yields a folder in `scratch` to fill, which then takes the place of `path`."""
    partial = _partial(scratch)
    partial.mkdir()
    try:
        yield partial
        _sync(partial)
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            remove_folder(path, scratch)
        partial.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path, scratch: Path) -> None:
    shutil.rmtree(path.rename(_partial(scratch)))


def sweep(scratch: Path) -> None:
    """Removes what interrupted writes left."""
    for path in scratch.glob(f"{PARTIAL}*"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _partial(folder: Path) -> Path:
    return folder / f"{PARTIAL}{uuid.uuid4().hex}"


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
