"""What the command line runs in a job's pod to read its folder: `serve`. A reader pod itself runs `serve wait`."""

import fcntl
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from rljob.storage import remote
from rljob.storage.backend import PIECE_BYTES, StorageBackend, StorageError, open_place
from rljob_api.launch import LAUNCH_FILE, Launch

UNUSED_SECONDS = 120


def serve(place: StorageBackend, requests: Iterable[bytes], output: BinaryIO) -> None:
    def frame(kind: bytes, content: bytes | memoryview = b"") -> None:
        output.writelines((remote.HEAD.pack(kind, len(content)), content))

    for request in requests:
        method, name = json.loads(request)
        try:
            listing = {"names": place.names, "sizes": place.sizes}.get(method)
            for piece in [json.dumps(listing(name)).encode()] if listing else place.read(name):
                for start in range(0, len(piece), PIECE_BYTES):
                    frame(remote.DATA, memoryview(piece)[start : start + PIECE_BYTES])
            frame(remote.END)
        except FileNotFoundError:
            frame(remote.ABSENT)
        except (StorageError, OSError) as error:
            frame(remote.TROUBLE, str(error).encode())
        output.flush()


def _wait_while_used(lock: BinaryIO) -> None:
    """So that a reader pod frees the volume even if the command that made it was killed."""
    used = time.monotonic()
    while time.monotonic() - used < UNUSED_SECONDS:
        time.sleep(1)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)
        except BlockingIOError:
            used = time.monotonic()


def main() -> None:
    with Path(tempfile.gettempdir(), "rljob-reading").open("ab") as lock:
        if sys.argv[1:] == ["wait"]:
            _wait_while_used(lock)
            return
        fcntl.flock(lock, fcntl.LOCK_SH)
        launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
        serve(open_place(launch.folder), sys.stdin.buffer, sys.stdout.buffer)


if __name__ == "__main__":
    main()
