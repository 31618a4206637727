"""The log of a preflight or driver. What its libraries and Ray's workers print goes through it too."""

import contextlib
import io
import logging
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from rljob_api import logs, redaction
from rljob_api.launch import Outcome, Result

_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_root = logging.getLogger("rljob")


class _Captured(io.TextIOWrapper):
    def __init__(self, stream: TextIO) -> None:
        super().__init__(io.FileIO(stream.fileno(), "w", closefd=False), "utf-8", "backslashreplace")
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        *lines, rest = (getattr(self._unfinished, "text", "") + text).split("\n")
        # A progress bar draws itself again after each carriage return.
        self._unfinished.text = rest[rest.rfind("\r", 0, -1) + 1 :][: 2 * logs.LONGEST_ENTRY]
        for line in lines:
            if shown := _COLOURS.sub("", line.rstrip().rpartition("\r")[2]):
                _root.getChild("output").info("%s", shown)
        return len(text)


def configure() -> None:
    logging.raiseExceptions = False  # It would report a failed write by writing.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _root.setLevel(logging.INFO)
    _root.propagate = False
    add(logging.StreamHandler(sys.stdout))
    sys.stdout, sys.stderr = _Captured(sys.stdout), _Captured(sys.stderr)


def add(handler: logging.Handler) -> None:
    handler.setFormatter(logs.formatter())
    _root.addHandler(handler)


@contextlib.contextmanager
def to_file(path: Path) -> Iterator[None]:
    """Writes the log of a job in its caller's process. Standard output and error stay the caller's."""
    level, propagates = _root.level, _root.propagate
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    _root.setLevel(logging.INFO)
    _root.propagate = False
    add(handler)
    try:
        yield
    finally:
        _root.removeHandler(handler)
        handler.close()
        _root.setLevel(level)
        _root.propagate = propagates


def concluded(outcome: Outcome) -> Outcome:
    """Logs the outcome, with the traceback of a crash, and returns it with secrets hidden."""
    log = _root.getChild("driver")
    outcome = outcome.but(message=redaction.hide(outcome.message))
    if outcome.result in (Result.DONE, Result.STOPPED):
        log.info("%s", f"{outcome.reason}. {outcome.message}".rstrip())
    else:
        unexpected = outcome.result == Result.CRASHED and sys.exception() is not None
        log.error("%s: %s", outcome.reason, outcome.message, exc_info=unexpected)
    return outcome


def close() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.write("\n")  # It ends an unfinished line.
    for handler in _root.handlers:
        handler.close()
