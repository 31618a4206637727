"""Serves a run folder over standard input and output. `rljob.storage.remote` has the protocol and the client.

The command line execs `python -m rljob.storage.serve` in one of the job's pods. A reader pod, which exists only to
mount the run's storage for that, runs `python -m rljob.storage.serve wait` as its main process.
"""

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
from rljob.storage.backend import CHUNK_BYTES, StorageBackend, StorageError
from rljob.storage.factory import open_backend
from rljob_api.launch import LAUNCH_FILE, Launch

IDLE_TIMEOUT_SECONDS = 120


def serve(backend: StorageBackend, requests: Iterable[bytes], output: BinaryIO) -> None:
    """Writes the response to each request line to `output`."""

    def write_frame(kind: bytes, content: bytes | memoryview = b"") -> None:
        output.writelines((remote.FRAME_HEADER.pack(kind, len(content)), content))

    for request in requests:
        method, name = json.loads(request)
        try:
            for chunk in _handle(backend, method, name):
                for start in range(0, len(chunk), CHUNK_BYTES):
                    write_frame(remote.DATA, memoryview(chunk)[start : start + CHUNK_BYTES])
            write_frame(remote.END)
        except FileNotFoundError:
            write_frame(remote.NOT_FOUND)
        except (StorageError, OSError) as error:
            write_frame(remote.ERROR, str(error).encode())
        output.flush()


def _handle(backend: StorageBackend, method: str, name: str) -> Iterable[bytes]:
    """Returns the data of one response: a listing as JSON, or a file's content."""
    if method == "names":
        return [json.dumps(backend.names(name)).encode()]
    if method == "sizes":
        return [json.dumps(backend.sizes(name)).encode()]
    return backend.read(name)


def _wait_until_idle(lock: BinaryIO) -> None:
    """Returns once no server in this pod has held the lock for `IDLE_TIMEOUT_SECONDS`.

    A reader pod then ends and releases the volume, even if the command that created it was killed.
    """
    last_used = time.monotonic()
    while time.monotonic() - last_used < IDLE_TIMEOUT_SECONDS:
        time.sleep(1)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)
        except BlockingIOError:
            last_used = time.monotonic()


def main() -> None:
    with Path(tempfile.gettempdir(), "rljob-reading").open("ab") as lock:
        if sys.argv[1:] == ["wait"]:
            _wait_until_idle(lock)
            return
        fcntl.flock(lock, fcntl.LOCK_SH)
        launch = Launch.model_validate_json(Path(os.environ[LAUNCH_FILE]).read_bytes())
        serve(open_backend(launch.folder), sys.stdin.buffer, sys.stdout.buffer)


if __name__ == "__main__":
    main()
