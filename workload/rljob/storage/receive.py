"""Reads the archive of a job's files from standard input, and writes it to the job's storage.

`rljob submit` execs `python -m rljob.storage.receive SIZE` in the preflight pod. SIZE is the archive's size in bytes.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rljob.storage.backend import Bytes, Hasher, StorageError
from rljob.storage.factory import open_backend
from rljob_api.launch import LAUNCH_FILE, Launch


def main() -> None:
    launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
    files = launch.files
    if files is None:
        sys.exit("the job names no files")

    def verified_chunks() -> Iterator[Bytes]:
        """Yields the upload. On a checksum mismatch it exits, before the backend commits the file."""
        hasher = Hasher()
        yield from hasher.pass_through(_read_stdin(int(sys.argv[1])))
        if hasher.checksum.sha256 != files.sha256:
            sys.exit("the upload was cut short, or is not the one that the job names")

    try:
        open_backend(launch.folder).write(files.archive, verified_chunks())
    except StorageError as error:
        sys.exit(error.message)
    except OSError as error:
        sys.exit(f"user {os.getuid()} cannot write to {launch.uri}: {error.strerror}")


def _read_stdin(size: int) -> Iterator[bytes]:
    """Yields `size` bytes of standard input in chunks, or fewer if it ends early."""
    remaining = size
    while remaining:
        chunk = sys.stdin.buffer.read(min(remaining, 2**20))
        if not chunk:
            return
        remaining -= len(chunk)
        yield chunk


if __name__ == "__main__":
    main()
