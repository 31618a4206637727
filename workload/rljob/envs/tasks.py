"""Tasks, kept on disk so that memory does not grow with the data."""

import json
import os
import tempfile
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rljob.seeds import FIRST_TRAINING_SEED
from rljob_api.base import Json

ID_COLUMNS = ("id", "ID", "Id", "task_id", "question_id", "problem_id", "unique_id", "uid", "uuid", "idx", "index")


@dataclass(frozen=True)
class Task:
    environment: str
    id: str
    """Where it came from, such as a file and row."""
    messages: Sequence[Json] = ()
    row: Json = field(default_factory=dict)
    """Every column. For a text environment, the seed and the split."""
    conversational: bool = False
    """Whether the file holds the prompt as messages, and not as text."""

    @property
    def row_id(self) -> str | int | None:
        """What the data set calls this task, if it has a column for that."""
        extra = self.row.get("extra_info")
        for columns in (self.row, extra if isinstance(extra, dict) else {}):
            for name in ID_COLUMNS:
                if isinstance(value := columns.get(name), str | int) and value != "":
                    return value
        return None


class TaskList(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Task: ...


class DiskTaskList:
    def __init__(self, environment: str) -> None:
        self._environment = environment
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the run)
        self._ends = array("q", [0])

    def append(self, task: Task) -> None:
        self._ends.append(
            self._ends[-1]
            + self._file.write(json.dumps([task.id, task.messages, task.row, task.conversational]).encode())
        )

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Task:
        self._file.flush()
        start, end = self._ends[index], self._ends[index + 1]
        return Task(self._environment, *json.loads(os.pread(self._file.fileno(), end - start, start)))


@dataclass(frozen=True)
class TaskSubset:
    tasks: TaskList
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Task:
        return self.tasks[int(self.indices[index])]


@dataclass(frozen=True)
class SeedTasks:
    """A text environment's tasks. Training draws its seeds from far above those that are held out."""

    environment: str
    split: str
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Task:
        seed = index if self.split == "eval" else FIRST_TRAINING_SEED + index
        return Task(self.environment, f"seed {seed}", row={"seed": seed, "split": self.split})


@dataclass(frozen=True)
class TaskSplits:
    """All that an environment has to offer."""

    train: TaskList
    held_out: TaskList
    everything: TaskList
    """For a data set, all tasks of `path` in the order of its files."""
    digest: str
    prompt_tokens: Sequence[int] = ()
    """The lengths of the first prompts."""
    too_long: int = 0
    apart: TaskList = ()
    """All tasks of the files that held-out tasks have to themselves."""
    files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a data set, the names of its files under train, heldOut and ignored."""
    unseen_columns: Sequence[str] = ()
    """The columns that the model does not see, apart from the answer's."""
    prompts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """Hashes of each of `everything`."""
    barred: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """Hashes of the tasks that must not be trained on."""
