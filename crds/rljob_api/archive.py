"""Packs and unpacks the archive in which a user's files are shipped. The same files always give the same bytes."""

import gzip
import os
import stat
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

MAX_CODE_BYTES = 100 * 2**20
# A folder that contains one of these files is a virtual environment, a run or a model, rather than code.
NON_CODE_MARKERS = ("pyvenv.cfg", "run.json", "model.safetensors", "model.safetensors.index.json")


def iter_visible_files(folder: Path) -> Iterator[Path]:
    """Yields a folder's files in a fixed order, skipping hidden files, caches and folders that are not code."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if _is_code_folder(here, name))
        yield from (here / name for name in sorted(names) if not name.startswith(".") and (here / name).is_file())


def iter_all_files(folder: Path) -> Iterator[Path]:
    """Yields all of a folder's files in a fixed order, including hidden ones, which an agent task may need."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if not _links_to_ancestor(here, name))
        yield from (here / name for name in sorted(names) if (here / name).is_file())


def code_files(folder: Path) -> list[Path]:
    """Returns the files of the `spec.code.path` folder. Raises a `Refusal` if it is missing or too large."""
    if not folder.is_dir():
        raise Refusal(Reason.CODE_NOT_FOUND, f"spec.code.path: there is no folder {os.path.normpath(folder)}.")
    files = []
    size = 0
    for file in iter_visible_files(folder):
        files.append(file)
        size += file.stat().st_size
        if size > MAX_CODE_BYTES:
            raise Refusal(
                Reason.CODE_TOO_LARGE,
                f"spec.code.path: {folder} holds over {MAX_CODE_BYTES // 2**20} MiB, including {file.name}. "
                "Keep the code in a separate folder from data and models.",
            )
    return files


def pack(files: Mapping[str, Path], into: IO[bytes], level: int = 6) -> None:
    """Writes the files, keyed by their names in the archive, as a tar.gz with the given compression level."""
    with (
        gzip.GzipFile("", "wb", level, into, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for name, path in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            status = path.stat()
            entry.size = status.st_size
            entry.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)


def unpack(source: IO[bytes], folder: Path) -> None:
    """Extracts an archive into `folder`. Raises a `Refusal` unless every entry is a regular file inside it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=source, mode="r|gz") as archive:
        for entry in archive:
            # tarfile's extraction filter would do this, but it needs Python 3.11.4.
            if not entry.isfile() or not (folder / entry.name).resolve().is_relative_to(folder.resolve()):
                raise Refusal(
                    Reason.INVALID_FILES,
                    f"The archive of shipped files contains {entry.name!r}, which is not a regular file inside it.",
                )
            archive.extract(entry, folder)


def _is_code_folder(parent: Path, name: str) -> bool:
    folder = parent / name
    if name.startswith(".") or name == "__pycache__" or any((folder / marker).exists() for marker in NON_CODE_MARKERS):
        return False
    return not _links_to_ancestor(parent, name)


def _links_to_ancestor(parent: Path, name: str) -> bool:
    """Returns whether a subfolder is a link to `parent` or to one of its ancestors, which a walk would loop on."""
    return parent.resolve().is_relative_to((parent / name).resolve())
