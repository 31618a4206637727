"""Keeps the files that a program wrote into its copy of the code folder, which ends with the attempt."""

import logging
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rljob.storage.backend import PIECE_BYTES
from rljob.storage.folder import PROGRAM, RunFolder
from rljob_api.credentials import is_credential

log = logging.getLogger(__name__)
# A folder of their own, so that none replaces a file that the program put in client.folder().
KEPT = f"{PROGRAM}/workdir"
# Left free on a volume, for the run's status and logs.
SPARE_BYTES = 64 * 2**20
MOST_NAMED = 5


class Outputs:
    def __init__(self, working_folder: Path) -> None:
        """Notes the files that are there before the program starts."""
        self._folder = working_folder
        self._before = dict(_versions(working_folder))

    def keep(self, run: RunFolder, progressed: Callable[[], None]) -> str:
        """Copies new and changed files into the run, smallest first. Returns a sentence on any that are left out."""
        changed = {file: version for file, version in _versions(self._folder) if self._before.get(file) != version}
        left_out = []
        for file in sorted(changed, key=changed.__getitem__):
            name = file.relative_to(self._folder).as_posix()
            size, _ = changed[file]
            if cause := _copy(file, size, run, f"{KEPT}/{name}", progressed):
                log.warning("%s is not kept: %s.", name, cause)
                left_out.append(f"{name[-100:]} ({cause})")
        if kept := len(changed) - len(left_out):
            log.info("Files kept from the working folder, in %s/%s: %d", run.uri, KEPT, kept)
        if not left_out:
            return ""
        more = f", and {len(left_out) - MOST_NAMED} more" if len(left_out) > MOST_NAMED else ""
        return f"Not kept from the working folder: {', '.join(left_out[:MOST_NAMED])}{more}."


def _copy(file: Path, size: int, run: RunFolder, name: str, progressed: Callable[[], None]) -> str | None:
    """Returns the cause if the file is not copied."""

    def pieces(source: IO[bytes]) -> Iterator[bytes]:
        source.seek(0)
        while piece := source.read(PIECE_BYTES):
            yield piece
            progressed()

    progressed()
    if is_credential(file):
        return "it looks like a credential"
    if (room := run.patiently(run.place.room)) is not None and size + SPARE_BYTES > room:
        return "the volume has no room"
    try:
        source = file.open("rb")
    except (FileNotFoundError, PermissionError):
        return "it cannot be read"
    with source:
        run.patiently(lambda: run.place.write(name, pieces(source)))
    return None


def _versions(folder: Path) -> Iterator[tuple[Path, tuple[int, int]]]:
    """Each file's size and time, without links, hidden files, caches and virtual environments.

    `archive.files_in` would also pass over a folder that holds a model, which is the likeliest result.
    """
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if _is_wanted(Path(parent, name))]
        for file in (Path(parent, name) for name in names if not name.startswith(".")):
            try:
                status = file.lstat()
            except FileNotFoundError:  # A process that the program left running has removed it.
                continue
            if stat.S_ISREG(status.st_mode):
                yield file, (status.st_size, status.st_mtime_ns)


def _is_wanted(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name == "__pycache__" or os.path.exists(folder / "pyvenv.cfg"))
