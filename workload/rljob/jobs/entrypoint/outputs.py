"""Stores the files that an entrypoint wrote to its copy of the code folder, which is deleted after the attempt."""

import logging
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from rljob.storage.backend import CHUNK_BYTES
from rljob.storage.folder import RunFolder
from rljob.storage.layout import ENTRYPOINT_FOLDER
from rljob_api.credentials import is_credential

log = logging.getLogger(__name__)
# The files get a subfolder of their own, so that none replaces a file that the entrypoint put in client.folder().
OUTPUT_FOLDER = f"{ENTRYPOINT_FOLDER}/workdir"
# This much of a volume is left free for the run's status and logs.
RESERVED_BYTES = 64 * 2**20
MAX_NAMED_FILES = 5


class OutputFiles:
    """Finds the files that an entrypoint adds or changes in its working folder. Create it before the process starts."""

    def __init__(self, working_folder: Path) -> None:
        self._working_folder = working_folder
        self._initial_versions = dict(_file_versions(working_folder))

    def copy_to(self, run_folder: RunFolder, on_progress: Callable[[], None]) -> str:
        """Copies new and changed files to the run folder, smallest first.

        Returns a sentence that names the files which were left out, or an empty string if there are none.
        """
        changed = {
            file: version
            for file, version in _file_versions(self._working_folder)
            if self._initial_versions.get(file) != version
        }
        left_out = []
        for file in sorted(changed, key=changed.__getitem__):
            name = file.relative_to(self._working_folder).as_posix()
            size, _ = changed[file]
            cause = _copy_file(file, size, run_folder, f"{OUTPUT_FOLDER}/{name}", on_progress)
            if cause:
                log.warning("%s is not kept: %s.", name, cause)
                left_out.append(f"{name[-100:]} ({cause})")
        copied = len(changed) - len(left_out)
        if copied:
            log.info("Files kept from the working folder, in %s/%s: %d", run_folder.uri, OUTPUT_FOLDER, copied)
        if not left_out:
            return ""
        more = f", and {len(left_out) - MAX_NAMED_FILES} more" if len(left_out) > MAX_NAMED_FILES else ""
        return f"Not kept from the working folder: {', '.join(left_out[:MAX_NAMED_FILES])}{more}."


def _copy_file(file: Path, size: int, run_folder: RunFolder, name: str, on_progress: Callable[[], None]) -> str | None:
    """Copies a file to `name` in the run folder. Returns None, or the reason why the file was left out."""

    def read_chunks(source: IO[bytes]) -> Iterator[bytes]:
        source.seek(0)
        while chunk := source.read(CHUNK_BYTES):
            yield chunk
            on_progress()

    on_progress()
    if is_credential(file):
        return "it looks like a credential"
    free_bytes = run_folder.with_retries(run_folder.backend.free_bytes)
    if free_bytes is not None and size + RESERVED_BYTES > free_bytes:
        return "the volume has no room"
    try:
        source = file.open("rb")
    except (FileNotFoundError, PermissionError):
        return "it cannot be read"
    with source:
        run_folder.with_retries(lambda: run_folder.backend.write(name, read_chunks(source)))
    return None


def _file_versions(folder: Path) -> Iterator[tuple[Path, tuple[int, int]]]:
    """Yields each file with its size and modification time. Skips links, hidden files, caches and virtual environments.

    `archive.iter_visible_files` would also skip a folder that holds a model, which is the most likely output.
    """
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if _may_hold_outputs(Path(parent, name))]
        for file in (Path(parent, name) for name in names if not name.startswith(".")):
            try:
                status = file.lstat()
            except FileNotFoundError:  # A process that the entrypoint left running has removed it.
                continue
            if stat.S_ISREG(status.st_mode):
                yield file, (status.st_size, status.st_mtime_ns)


def _may_hold_outputs(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name == "__pycache__" or os.path.exists(folder / "pyvenv.cfg"))
