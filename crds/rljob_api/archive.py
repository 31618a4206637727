"""The archive in which users' files travel. The same files always give the same bytes."""

import gzip
import os
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

MAX_CODE_BYTES = 100 * 2**20
# A folder with one of these is a virtual environment, a run or a model, and not code.
NOT_CODE = ("pyvenv.cfg", "run.json", "model.safetensors", "model.safetensors.index.json")


def files_in(folder: Path) -> Iterator[Path]:
    """In a fixed order, without hidden files and caches."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if _wanted(here, name))
        yield from (here / name for name in sorted(names) if not name.startswith(".") and (here / name).is_file())


def everything_in(folder: Path) -> Iterator[Path]:
    """Hidden files too, as a task's folder may need them."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if not _leads_up(here, name))
        yield from (here / name for name in sorted(names) if (here / name).is_file())


def code_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise Refusal(Reason.CODE_NOT_FOUND, f"spec.code.path: there is no folder {os.path.normpath(folder)}.")
    files, size = [], 0
    for file in files_in(folder):
        files.append(file)
        if (size := size + file.stat().st_size) > MAX_CODE_BYTES:
            raise Refusal(
                Reason.CODE_TOO_LARGE,
                f"spec.code.path: {folder} holds over {MAX_CODE_BYTES // 2**20} MiB, with {file.name}. "
                "Keep the code in a folder apart from data and models.",
            )
    return files


def pack(files: Mapping[str, Path], into: IO[bytes], level: int = 6) -> None:
    with (
        gzip.GzipFile("", "wb", level, into, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for name, path in sorted(files.items()):
            entry, status = tarfile.TarInfo(name), path.stat()
            entry.size, entry.mode = status.st_size, 0o755 if status.st_mode & 0o100 else 0o644
            with path.open("rb") as file:
                archive.addfile(entry, file)


def unpack(source: IO[bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=source, mode="r|gz") as archive:
        for entry in archive:
            # Python's own filter for this arrived only in 3.11.4.
            if not entry.isfile() or not (folder / entry.name).resolve().is_relative_to(folder.resolve()):
                raise Refusal(
                    Reason.INVALID_FILES, f"The shipped files hold {entry.name!r}, which is not a file among them."
                )
            archive.extract(entry, folder)


def _wanted(parent: Path, name: str) -> bool:
    folder = parent / name
    if name.startswith(".") or name == "__pycache__" or any((folder / mark).exists() for mark in NOT_CODE):
        return False
    return not _leads_up(parent, name)


def _leads_up(parent: Path, name: str) -> bool:
    """Such a link would never end."""
    return parent.resolve().is_relative_to((parent / name).resolve())
