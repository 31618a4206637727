"""Captures the error that kills vLLM's core or a worker. vLLM only logs it, and refers its caller to the log."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path

ERROR_FILE_VARIABLE = "RLJOB_VLLM_ERROR_FILE"
# The loggers of fatal errors. Other loggers also report errors that vLLM recovers from.
LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


class FirstErrorFile:
    """A file to which vLLM's processes write their first error. Later errors are only its consequences.

    Create it before those processes start, since they find it through an environment variable.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rljob-vllm-")
        self._file = Path(self._folder.name, "error")
        os.environ[ERROR_FILE_VARIABLE] = str(self._file)

    def read(self) -> str | None:
        """Returns the error, or None if no Python exception was logged, as when a process was killed."""
        with contextlib.suppress(FileNotFoundError):
            return self._file.read_text("utf-8").rstrip(".") or None
        return None

    def clear(self) -> None:
        """Forgets the error, before vLLM is started again."""
        self._file.unlink(missing_ok=True)


def record_first_error() -> None:
    """Makes this process write its first fatal error to the file. Call it in each of vLLM's processes."""
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_write_error)


def _write_error(record: logging.LogRecord) -> bool:
    """Writes a record's exception, if any, to the file. As a logging filter, it lets every record through."""
    error = record.exc_info[1] if record.exc_info else None
    if error:
        # An OSError means that an earlier error was written, or that the disk is full. The log has this one anyway.
        with (
            contextlib.suppress(OSError),
            open(os.environ[ERROR_FILE_VARIABLE], "x", encoding="utf-8", errors="replace") as file,
        ):
            file.write(" ".join([f"{type(error).__name__}:", *str(error).split()]))
    return True
