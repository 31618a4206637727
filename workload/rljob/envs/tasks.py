"""Tasks, kept on disk so that memory does not grow with the data."""

import json
import os
import tempfile
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rljob_api.base import Json


@dataclass(frozen=True)
class Task:
    environment: str
    id: str
    """Where it came from, such as a file and row."""
    messages: Sequence[Json]
    row: Json


class Tasks(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Task: ...


class Spool:
    def __init__(self, environment: str) -> None:
        self._environment = environment
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the run)
        self._ends = array("q", [0])

    def append(self, task: Task) -> None:
        self._ends.append(self._ends[-1] + self._file.write(json.dumps([task.id, task.messages, task.row]).encode()))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Task:
        self._file.flush()
        start, end = self._ends[index], self._ends[index + 1]
        return Task(self._environment, *json.loads(os.pread(self._file.fileno(), end - start, start)))


@dataclass(frozen=True)
class Selection:
    tasks: Tasks
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Task:
        return self.tasks[int(self.indices[index])]
