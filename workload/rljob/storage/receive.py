"""`rljob submit` runs this in the preflight pod, to put the job's files into its storage: receive SIZE."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from rljob.storage import files
from rljob_api.launch import FILES_ARCHIVE, LAUNCH_FILE, Launch


def main() -> None:
    launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
    folder = Path(launch.folder)
    partial = folder / f"{files.PARTIAL}upload-{os.getpid()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        received = files.write(partial, _standard_input(int(sys.argv[1])))
        if launch.files is None or received.sha256 != launch.files.sha256:
            sys.exit("the upload was cut short, or is not the one that the job names")
        partial.replace(folder / FILES_ARCHIVE)
    except OSError as error:
        sys.exit(f"user {os.getuid()} cannot write to {launch.uri}: {error.strerror}")
    finally:
        partial.unlink(missing_ok=True)


def _standard_input(size: int) -> Iterator[bytes]:
    while size and (piece := sys.stdin.buffer.read(min(size, 2**20))):
        size -= len(piece)
        yield piece


if __name__ == "__main__":
    main()
