"""Splits an environment's tasks into training and held-out ones, and leaves out those that are too long."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rljob.envs.tasks import TaskList, TaskSplits, TaskSubset
from rljob.models.chat import ChatTokenizer
from rljob.storage.folder import RunFolder
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec

# An environment that is trained on, and has no separate held-out data, holds out at most one in this many of its
# distinct prompts. A smaller one still holds out one prompt, unless that is its only one.
HELD_OUT_ONE_IN = 5
# The number of prompts, from the start of the data, whose length is always counted exactly.
MEASURED_PROMPTS = 10_000
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class LoadContext:
    """What an environment is given to read its tasks with."""

    chat: ChatTokenizer
    max_prompt_tokens: int
    held_out_limit: int
    """The maximum number of tasks to hold out."""
    base: Path
    """The directory that relative paths are resolved against."""
    resolve: Callable[[str, str], Path]
    """Takes a path from the spec and the name of its field, for errors, and returns the path on this machine."""
    notice: Callable[[str], None]
    """Shows the user a warning that does not stop the job."""
    rules: int
    """The edition of the rules that the run started with. See `rljob.envs.rules`."""
    tool_tokens: int = 0
    """The number of tokens that the tools' schemas add to every prompt."""
    trains: bool = False
    """Whether the tasks will be trained on. If so, a path whose files are all held-out data is refused."""
    shared_limit: int | None = None
    """Replaces `held_out_limit` for a benchmark (weight 0) that reads the same path as a trained environment.

    Holding out all of its tasks would leave none to train on. It is not used if there is separate held-out data.
    """
    max_length: int = sys.maxsize
    """The length of the longest conversation that sft can train on, with its replies."""
    locate_episodes: Callable[[EnvironmentSpec, str], RunFolder] | None = None
    """Takes an environment and the name of its field `episodes`, and returns the folder of the run that this names."""
    run_folders: Sequence[RunFolder] = ()
    """The folders that may hold a copy of those episodes."""


@dataclass(frozen=True)
class TaskTable:
    """The tasks that were read from one path, before they are split."""

    tasks: TaskList
    lengths: NDArray[np.int32]
    """Each prompt's length in tokens: exact for the first prompts and any that could be too long, else a bound."""
    hashes: NDArray[np.int64]
    """Two hashes per task, of its prompt and of its raw content. The second finds copies under any prompt template."""
    usable: Indices
    """The indices of the tasks that fit in the context and can be scored."""
    digest: str
    too_long: int
    """The number of tasks whose prompt is too long."""
    unseen_columns: Sequence[str] = ()


def build_table(
    tasks: TaskList, lengths: Sequence[int], hashes: Sequence[int], digest: str, path: str, context: LoadContext
) -> TaskTable:
    """Returns a table in which tasks that are too long are not usable. Raises a `Refusal` if all of them are.

    `hashes` is flat, with two entries per task.
    """
    usable = np.flatnonzero(np.asarray(lengths) <= context.max_prompt_tokens)
    limit = f"the {context.max_prompt_tokens} tokens that model.maxLength leaves beside sampling.maxNewTokens"
    if len(usable) == 0:
        raise Refusal(
            Reason.PROMPTS_TOO_LONG, f"{path}: every prompt is longer than {limit}. The shortest has {min(lengths)}."
        )
    too_long = len(tasks) - len(usable)
    if too_long:
        context.notice(
            f"{path}: {too_long} of {len(tasks)} prompts are longer than {limit}, and are left out. "
            f"The longest has {max(lengths)}."
        )
    return TaskTable(tasks, np.asarray(lengths), np.asarray(hashes).reshape(-1, 2), usable, digest, too_long)


def split(
    environment: EnvironmentSpec, main: TaskTable, separate: TaskTable | None, context: LoadContext
) -> TaskSplits:
    """Chooses the held-out tasks: from `separate` if it is given, and otherwise from `main`.

    The training tasks still include the held-out ones, until `exclude_held_out_from_training` removes them.
    """
    if separate:
        held_out = TaskSubset(separate.tasks, _choose_held_out(separate, context.held_out_limit))
        excluded_hashes = separate.hashes
    else:
        max_held_out = len(np.unique(main.hashes[main.usable, 0]))
        if environment.weight != 0:  # Leave most of the distinct prompts, and at least one, for training.
            max_held_out = min(max(max_held_out // HELD_OUT_ONE_IN, 1), max_held_out - 1)
        held_out = TaskSubset(main.tasks, _choose_held_out(main, min(context.held_out_limit, max_held_out)))
        excluded_hashes = main.hashes[held_out.indices]
    if context.held_out_limit and not held_out:
        context.notice(f"{environment.name} has only one prompt, so nothing is held out for evaluation.")
    digests = main.digest + (separate.digest if separate else "")
    return TaskSplits(
        train=TaskSubset(main.tasks, main.usable if environment.weight else main.usable[:0]),
        held_out=held_out,
        all_tasks=main.tasks,
        digest=hashlib.sha256(digests.encode()).hexdigest()[:16],
        prompt_tokens=main.lengths[:MEASURED_PROMPTS].tolist(),
        too_long=main.too_long,
        separate_held_out=separate.tasks if separate else (),
        unseen_columns=main.unseen_columns,
        task_hashes=main.hashes,
        excluded_hashes=excluded_hashes,
    )


def exclude_held_out_from_training(
    splits_by_name: dict[str, TaskSplits], notice: Callable[[str], None]
) -> dict[str, TaskSplits]:
    """Returns each environment's splits without the training tasks that any of the environments holds out.

    Raises a `Refusal` if that removes all of an environment's training tasks.
    """
    excluded_hashes = np.concatenate([splits.excluded_hashes.ravel() for splits in splits_by_name.values()])
    result = dict(splits_by_name)
    for name, splits in splits_by_name.items():
        train = splits.train
        if not isinstance(train, TaskSubset) or len(train) == 0:
            continue
        indices = _without_hashes(train.indices, splits.task_hashes, excluded_hashes)
        if len(indices) == 0:
            raise Refusal(
                Reason.INVALID_DATA, f"Every task of {name} is also held out, and held-out tasks are never trained on."
            )
        held_out_from_train = len(splits.held_out) if getattr(splits.held_out, "tasks", None) is train.tasks else 0
        duplicates = len(train) - len(indices) - held_out_from_train
        if duplicates:
            notice(f"{name}: {duplicates} training tasks have the prompt of a held-out one, and are left out.")
        result[name] = replace(splits, train=TaskSubset(train.tasks, indices))
    return result


def exclude_trained_from_held_out(
    splits: TaskSplits, trained_hashes: NDArray[np.int64], usable: TaskList | None
) -> TaskSplits:
    """Returns `splits` without the held-out tasks that the run has trained on.

    If the held-out tasks come from the main data, untrained tasks of `usable` replace those that are removed.
    """
    held_out = splits.held_out
    if not isinstance(held_out, TaskSubset):
        return splits
    is_from_main_data = held_out.tasks is splits.all_tasks
    hashes = splits.task_hashes if is_from_main_data else splits.excluded_hashes
    indices = _without_hashes(held_out.indices, hashes, trained_hashes)
    if len(indices) < len(held_out) and is_from_main_data and isinstance(usable, TaskSubset):
        # A changed prompt template or length limit selects other tasks to hold out, which may have been trained on.
        # The tasks that were held out until then have not, so they can fill the gap.
        spare = _without_hashes(np.setdiff1d(usable.indices, held_out.indices), hashes, trained_hashes)
        indices = np.union1d(indices, spare[: len(held_out) - len(indices)])
    return replace(splits, held_out=TaskSubset(held_out.tasks, indices))


def _without_hashes(indices: Indices, hashes: NDArray[np.int64], unwanted: NDArray[np.int64]) -> Indices:
    """Returns the `indices` of the tasks that have neither of their two `hashes` in `unwanted`."""
    kept: Indices = indices[~np.isin(hashes[indices], unwanted).any(axis=1)]
    return kept


def _choose_held_out(table: TaskTable, count: int) -> Indices:
    """Returns the tasks with the lowest distinct prompt hashes, which depend on neither the seed nor the file order."""
    _, first_occurrences = np.unique(table.hashes[table.usable, 0], return_index=True)
    return np.sort(table.usable[first_occurrences[:count]])
