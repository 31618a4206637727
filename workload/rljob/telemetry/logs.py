"""Configures logging in the preflight and the driver. Output that libraries and Ray's workers print is logged too."""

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
from rljob_api.outcome import AttemptResult, Outcome

_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_root = logging.getLogger("rljob")


class _LoggingStream(io.TextIOWrapper):
    """Replaces standard output or error, and logs each line that is written to it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(io.FileIO(stream.fileno(), "w", closefd=False), "utf-8", "backslashreplace")
        self._partial_line = threading.local()

    def write(self, text: str) -> int:
        *lines, rest = (getattr(self._partial_line, "text", "") + text).split("\n")
        # A progress bar redraws itself after each carriage return, so only the text after the last one is kept.
        redraw_start = rest.rfind("\r", 0, -1) + 1
        self._partial_line.text = rest[redraw_start:][: 2 * logs.MAX_ENTRY_LENGTH]
        for line in lines:
            last_drawn = line.rstrip().rpartition("\r")[2]
            if message := _ANSI_ESCAPE.sub("", last_drawn):
                _root.getChild("output").info("%s", message)
        return len(text)


def configure() -> None:
    """Logs to standard output, and redirects this process's standard output and error into the log."""
    logging.raiseExceptions = False  # Reporting a failed write to standard error would cause another write.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _root.setLevel(logging.INFO)
    _root.propagate = False
    add_handler(logging.StreamHandler(sys.stdout))
    sys.stdout = _LoggingStream(sys.stdout)
    sys.stderr = _LoggingStream(sys.stderr)


def add_handler(handler: logging.Handler) -> None:
    """Adds a handler to rljob's logger, with rljob's log format."""
    handler.setFormatter(logs.formatter())
    _root.addHandler(handler)


@contextlib.contextmanager
def to_file(path: Path) -> Iterator[None]:
    """Logs an in-process job to a file for the duration of the block. Standard output and error are left alone."""
    previous_level = _root.level
    previous_propagate = _root.propagate
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    _root.setLevel(logging.INFO)
    _root.propagate = False
    add_handler(handler)
    try:
        yield
    finally:
        _root.removeHandler(handler)
        handler.close()
        _root.setLevel(previous_level)
        _root.propagate = previous_propagate


def log_outcome(outcome: Outcome) -> Outcome:
    """Logs the outcome, with the traceback of a crash, and returns it with secrets hidden."""
    log = _root.getChild("driver")
    outcome = outcome.updated(message=redaction.redact(outcome.message))
    if outcome.result in (AttemptResult.DONE, AttemptResult.STOPPED):
        log.info("%s", f"{outcome.reason}. {outcome.message}".rstrip())
    else:
        with_traceback = outcome.result == AttemptResult.CRASHED and sys.exception() is not None
        log.error("%s: %s", outcome.reason, outcome.message, exc_info=with_traceback)
    return outcome


def close() -> None:
    """Logs any unterminated line of standard output and error, and closes the handlers."""
    for stream in (sys.stdout, sys.stderr):
        stream.write("\n")
    for handler in _root.handlers:
        handler.close()
