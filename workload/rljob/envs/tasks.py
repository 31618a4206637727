"""Tasks, lists of tasks, and an environment's training and held-out splits."""

import os
import tempfile
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from rljob.envs.image_spool import ImageSpool
from rljob.seeds import FIRST_TRAINING_SEED
from rljob_api.base import Json

# The columns that may hold a row's id, in order of preference.
ID_COLUMNS = ("id", "ID", "Id", "task_id", "question_id", "problem_id", "unique_id", "uid", "uuid", "idx", "index")


@dataclass(frozen=True)
class Task:
    """One problem for the policy to solve."""

    environment: str
    id: str
    """A name for people that says where the task came from, such as a file and a row number."""
    messages: Sequence[Json] = ()
    """The prompt, if it is known before an episode starts."""
    row: Json = field(default_factory=dict)
    """The task's data: every column of its row in a file, or the `seed` and `split` of a generated task."""
    conversational: bool = False
    """Whether the source holds the prompt as a list of messages, and not as text."""
    demonstration: Json | None = None
    """For sft, the rest of the conversation that `messages` start. See `rljob.envs.supervised.demonstrations`."""

    @property
    def row_id(self) -> str | int | None:
        """The task's id in its source, if the row or its `extra_info` has a column for that."""
        extra = self.row.get("extra_info")
        for columns in (self.row, extra if isinstance(extra, dict) else {}):
            for name in ID_COLUMNS:
                value = columns.get(name)
                if isinstance(value, str | int) and value != "":
                    return value
        return None


class TaskList(Protocol):
    """A sequence of tasks with random access. Tasks may be read or generated on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Task: ...


class DiskTaskList:
    """An append-only `TaskList` in a temporary file, so that memory does not grow with the data."""

    def __init__(self, environment: str) -> None:
        self._environment = environment
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the run)
        self._offsets = array("q", [0])
        """The position in the file at which each task starts, followed by the end of the last one."""
        self._images = ImageSpool()

    def append(self, task: Task) -> None:
        fields = [task.id, task.messages, task.row, task.conversational, task.demonstration]
        size = self._file.write(self._images.dumps(fields))
        self._offsets.append(self._offsets[-1] + size)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Task:
        self._file.flush()
        start, end = self._offsets[index], self._offsets[index + 1]
        return Task(self._environment, *self._images.loads(os.pread(self._file.fileno(), end - start, start)))


@dataclass(frozen=True)
class TaskSubset:
    """A `TaskList` that is a view of some of the tasks in another."""

    tasks: TaskList
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Task:
        return self.tasks[int(self.indices[index])]


@dataclass(frozen=True)
class SeedTasks:
    """A `TaskList` in which each task is only a seed. Held-out seeds count from 0, and training seeds are far above."""

    environment: str
    split: str
    """Either "train" or "eval"."""
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Task:
        seed = index if self.split == "eval" else FIRST_TRAINING_SEED + index
        return Task(self.environment, f"seed {seed}", row={"seed": seed, "split": self.split})


@dataclass(frozen=True)
class TaskSplits:
    """An environment's training and held-out tasks, and what was learned about them while they were read."""

    train: TaskList
    held_out: TaskList
    all_tasks: TaskList
    """All tasks of the main data in their original order, including those that are held out or not usable."""
    digest: str
    """A fingerprint of the data, by which a resumed run detects that it has changed."""
    prompt_tokens: Sequence[int] = ()
    """The lengths of the first prompts, in tokens."""
    too_long: int = 0
    """The number of tasks that were left out because their prompt is too long."""
    separate_held_out: TaskList = ()
    """All tasks of the separate held-out data, if there is any. `held_out` is then a subset of these."""
    files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The names of the files that were found, if any, under the keys train, heldOut and ignored."""
    unseen_columns: Sequence[str] = ()
    """The columns that the model does not see, apart from the answer's."""
    task_hashes: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """Two hashes for each of `all_tasks`: that of its prompt, and that of its raw content."""
    excluded_hashes: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    """The hashes of the tasks never to train on: all of `separate_held_out` if there is any, or else `held_out`."""

    @classmethod
    def of_seeds(cls, environment: str, held_out_count: int, digest: str = "") -> "TaskSplits":
        """Returns the splits of an environment whose tasks are seeds."""
        train = SeedTasks(environment, "train", FIRST_TRAINING_SEED)
        return cls(train, SeedTasks(environment, "eval", held_out_count), train, digest)
