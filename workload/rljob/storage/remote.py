"""A read-only storage backend that reads a run folder through the standard input and output of `rljob.storage.serve`.

The command line uses it to read a run's files from a pod.

A request is one line of JSON: `[method, name]`. A response is a sequence of frames, each with a one-letter kind, a
length and that many bytes: any number of DATA frames, and then one END, NOT_FOUND or ERROR frame.
"""

import errno
import io
import json
import struct
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NoReturn

from rljob.storage.backend import CHUNK_BYTES, StorageError
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

FRAME_HEADER = struct.Struct(">cI")
DATA = b"d"
END = b"e"
NOT_FOUND = b"a"
ERROR = b"t"


class RemoteBackend:
    """A read-only `StorageBackend`. It reads one file at a time: a new request discards the rest of the last response.

    Args:
        location: The run folder's name in messages.
        send: Writes bytes to the server.
        receive: Reads exactly that many bytes from the server.
    """

    supports_rename = False

    def __init__(self, location: str, send: Callable[[bytes], None], receive: Callable[[int], bytes]) -> None:
        self.location = location
        self._send = send
        self._receive = receive
        self._response: Iterator[bytes] = iter(())

    def names(self, folder: str = "") -> list[str]:
        names = json.loads(b"".join(self._request("names", folder)))
        return [_validate_name(name) for name in names]

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = json.loads(b"".join(self._request("sizes", folder)))
        return {_validate_name(name): size for name, size in sizes.items()}

    def read(self, name: str) -> Iterator[bytes]:
        # With `yield from`, closing this generator would close the response, which the next request has to drain.
        for chunk in self._request("read", name):  # noqa: UP028
            yield chunk

    def read_range(self, name: str, start: int, size: int) -> bytearray:
        raise io.UnsupportedOperation(f"The pod that reads {self.location} sends only whole files.")

    def _raise_read_only(self, *_: Any, **__: Any) -> NoReturn:
        raise PermissionError(errno.EROFS, "Read-only", self.location)

    write = _raise_read_only
    create_if_absent = _raise_read_only
    remove = _raise_read_only
    create_draft = _raise_read_only
    publish_draft = _raise_read_only
    remove_partial_writes = _raise_read_only
    free_bytes = _raise_read_only

    def _request(self, method: str, name: str) -> Iterator[bytes]:
        """Drains the previous response, sends a request, and returns an iterator over the new response's data."""
        for _ in self._response:
            pass
        self._send(json.dumps([method, name]).encode() + b"\n")
        self._response = self._read_frames(name)
        return self._response

    def _read_frames(self, name: str) -> Iterator[bytes]:
        while True:
            kind, size = FRAME_HEADER.unpack(self._receive(FRAME_HEADER.size))
            if kind not in (DATA, END, NOT_FOUND, ERROR) or size > CHUNK_BYTES:
                raise Failure(Reason.READ_FAILED, f"The pod that reads {self.location} sent an invalid response.")
            content = self._receive(size)
            if kind == NOT_FOUND:
                raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.location}/{name}")
            if kind == ERROR:
                raise StorageError(Reason.STORAGE_UNREACHABLE, content.decode(errors="replace"), final=False)
            if kind == END:
                return
            yield content


def _validate_name(name: str) -> str:
    """Returns a listed name, or raises if it points outside the run folder.

    The server's pod runs users' code and so is not trusted, and these names become paths on the local machine.
    """
    if not name or name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
        raise Failure(Reason.READ_FAILED, f"The run's folder lists a file outside itself: {name!r:.200}")
    return name
