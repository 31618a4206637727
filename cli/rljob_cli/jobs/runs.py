"""Reads a run folder: its record, its JSON Lines files and its driver logs."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from rljob.storage import driver_log
from rljob.storage.backend import split_lines
from rljob.storage.folder import RunFolder, RunRecord
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason


@dataclass(frozen=True)
class RunReader:
    """A run that has begun training, opened for reading."""

    folder: RunFolder
    record: RunRecord
    """The contents of run.json."""

    @classmethod
    def from_folder(cls, folder: RunFolder) -> Self:
        """Opens the run in a folder. Raises `Refusal` if the folder has no run.json."""
        if (record := folder.record()) is None:
            raise Refusal(Reason.NOTHING_STORED, f"Training has not begun, so {folder.uri} holds nothing yet.")
        return cls(folder, record)

    @property
    def name(self) -> str:
        """The name of the run's job."""
        # Some records of format 1 have "engineArgs", which is not a valid job name, instead of the job's name.
        return self.folder.uri.rpartition("/")[2] if self.record.name == "engineArgs" else self.record.name

    def read_jsonl(self, name: str) -> Iterator[Json]:
        """Yields the entries of one of the run's JSON Lines files.

        An incomplete last line and a missing file are ignored, because a running job may be writing or removing it.
        """
        with contextlib.suppress(FileNotFoundError):
            for line_number, line in enumerate(split_lines(self.folder.backend.read(name)), 1):
                try:
                    entry = json.loads(line) if line.strip() else None
                    if entry is not None and not isinstance(entry["step"], int):
                        raise TypeError
                except (ValueError, TypeError, KeyError):
                    message = f"{self.folder.uri}/{name}: line {line_number} is malformed. Remove that line."
                    raise Refusal(Reason.NOT_A_RUN_FOLDER, message) from None
                if entry:
                    yield entry


def open_folder(location: str) -> RunFolder:
    """Returns the folder at a local path or an s3:// URI. Raises `Refusal` if this machine cannot read it."""
    if location.startswith("pvc://"):
        raise Refusal(
            Reason.NOT_A_RUN_FOLDER, f"{location} is in a cluster. Give its job's name instead; see: rljob runs"
        )
    if location.startswith("s3://") and not find_spec("botocore"):
        raise Refusal(Reason.NOT_INSTALLED, "Reading from S3 needs botocore: pip install botocore")
    location = location.rstrip("/") if location.startswith("s3://") else os.path.abspath(location)
    if os.path.isdir(location) and not os.access(location, os.R_OK | os.X_OK):
        raise Refusal(Reason.NOT_A_RUN_FOLDER, f"You may not read {location}.")
    return RunFolder(location, location)


def read_driver_log(folder: RunFolder, attempt: int, tail: int | None) -> Iterator[bytes]:
    """Yields the lines of an attempt's stored driver log without their newlines, or only the last `tail` lines."""
    try:
        lines = split_lines(folder.backend.read(driver_log.path_of(attempt)))
        yield from last_lines((line[:-1] for line in lines), tail)
    except FileNotFoundError:
        raise Refusal(Reason.NO_LOG, f"{folder.uri} has no log of attempt {attempt}.") from None


def last_lines(lines: Iterable[bytes], count: int | None) -> Iterable[bytes]:
    """Returns the last `count` lines, or all of them if `count` is None."""
    return lines if count is None else deque(lines, maxlen=count)
