"""Reads a run's folder through another process's input and output. `serve` is the other end.

A request is a line of JSON. An answer is frames of a letter, a length and that many bytes: any number with data, and
then one that ends it, or that names an error.
"""

import errno
import json
import struct
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NoReturn

from rljob.storage.backend import PIECE_BYTES, StorageError
from rljob_api.errors import Failure
from rljob_api.reasons import Reason

HEAD = struct.Struct(">cI")
DATA, END, ABSENT, TROUBLE = b"d", b"e", b"a", b"t"


class Remote:
    """A Place that can only be read. One file at a time: asking for more ends the reading of the last."""

    renames = False

    def __init__(self, location: str, send: Callable[[bytes], None], receive: Callable[[int], bytes]) -> None:
        self.location, self._send, self._receive = location, send, receive
        self._answer: Iterator[bytes] = iter(())

    def names(self, folder: str = "") -> list[str]:
        return [_inside(name) for name in json.loads(b"".join(self._ask("names", folder)))]

    def sizes(self, folder: str) -> dict[str, int]:
        return {_inside(name): size for name, size in json.loads(b"".join(self._ask("sizes", folder))).items()}

    def read(self, name: str) -> Iterator[bytes]:
        for piece in self._ask("read", name):  # noqa: UP028 (closing this must leave the rest to be skipped)
            yield piece

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise PermissionError(errno.EROFS, "Read-only", self.location)

    write = create = remove = draft = finish = sweep = room = _refuse

    def _ask(self, method: str, name: str) -> Iterator[bytes]:
        for _ in self._answer:
            pass
        self._send(json.dumps([method, name]).encode() + b"\n")
        self._answer = self._frames(name)
        return self._answer

    def _frames(self, name: str) -> Iterator[bytes]:
        while True:
            kind, size = HEAD.unpack(self._receive(HEAD.size))
            if kind not in (DATA, END, ABSENT, TROUBLE) or size > PIECE_BYTES:
                raise Failure(Reason.READ_FAILED, f"The pod that reads {self.location} answers in an unknown way.")
            content = self._receive(size)
            if kind == ABSENT:
                raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.location}/{name}")
            if kind == TROUBLE:
                raise StorageError(Reason.STORAGE_UNREACHABLE, content.decode(errors="replace"), False)
            if kind == END:
                return
            yield content


def _inside(name: str) -> str:
    """The other end runs users' code, and these names become files here."""
    if not name or name.startswith("/") or ".." in PurePosixPath(name).parts or "\0" in name:
        raise Failure(Reason.READ_FAILED, f"The run's folder lists a file outside itself: {name!r:.200}")
    return name
