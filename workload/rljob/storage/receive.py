"""`rljob submit` runs this in the preflight pod, to put the job's files into its storage: receive SIZE."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rljob.storage.backend import Bytes, Hasher, StorageError, open_place
from rljob_api.launch import LAUNCH_FILE, Launch


def main() -> None:
    launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
    if (files := launch.files) is None:
        sys.exit("the job names no files")

    def verified() -> Iterator[Bytes]:
        yield from (tally := Hasher()).over(_standard_input(int(sys.argv[1])))
        if tally.checksum.sha256 != files.sha256:
            sys.exit("the upload was cut short, or is not the one that the job names")

    try:
        open_place(launch.folder).write(files.archive, verified())
    except StorageError as trouble:
        sys.exit(trouble.message)
    except OSError as error:
        sys.exit(f"user {os.getuid()} cannot write to {launch.uri}: {error.strerror}")


def _standard_input(size: int) -> Iterator[bytes]:
    while size and (piece := sys.stdin.buffer.read(min(size, 2**20))):
        size -= len(piece)
        yield piece


if __name__ == "__main__":
    main()
