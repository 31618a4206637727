"""Brings out the error that ends vLLM's core or a worker. vLLM only logs it, and tells its caller to look there."""

import contextlib
import logging
import os
import tempfile
from pathlib import Path

VARIABLE = "RLJOB_VLLM_ERROR_FILE"
# Other loggers also tell of errors that vLLM gets over.
LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


class FirstError:
    """Make it before vLLM's processes start. Later errors follow from the first."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rljob-vllm-")
        self._file = Path(self._folder.name, "error")
        os.environ[VARIABLE] = str(self._file)

    def read(self) -> str | None:
        """None where there was no error in Python, as when a process was killed."""
        with contextlib.suppress(FileNotFoundError):
            return self._file.read_text("utf-8").rstrip(".") or None
        return None


def keep_first_error() -> None:
    """Call it in each of vLLM's processes."""
    for name in LOGGERS:
        logging.getLogger(name).addFilter(_keep)


def _keep(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]):
        # Either there is an earlier one or the disk is full. The log has it in both cases.
        with contextlib.suppress(OSError), open(os.environ[VARIABLE], "x", encoding="utf-8", errors="replace") as file:
            file.write(" ".join([f"{type(error).__name__}:", *str(error).split()]))
    return True
