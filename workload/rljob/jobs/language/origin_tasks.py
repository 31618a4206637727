"""Keeps a job from being evaluated on tasks that its origin, the checkpoint in spec.from, was trained on.

A checkpoint lists its training tasks as indices into each environment's main data, which identify them only while
that data is unchanged. It also lists hashes of its held-out tasks, so that those are still known to be untrained if
the data has changed. Environments whose tasks are only seeds are skipped, as their held-out seeds are never trained on.
An sft checkpoint has the hashes of its training prompts instead, which `warm_start` reads.
"""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rljob.envs import splitting
from rljob.envs.tasks import TaskSplits, TaskSubset
from rljob.jobs.base import Notice
from rljob.jobs.language import index_sets, warm_start
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.origin import TASK_HISTORY, TRAINING_TASKS, is_supervised
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# The limit for each environment. Every listed task takes 22 bytes in every checkpoint's manifest.
MAX_LISTED_HELD_OUT_TASKS = 2048
# Hashes of tasks, either flat or with two for each task as in `TaskSplits.task_hashes`.
Hashes = NDArray[np.int64]


def checkpoint_state(splits_by_name: Mapping[str, TaskSplits], origin_hashes: Hashes) -> Json:
    """Returns the task history that a checkpoint stores for the jobs that will start from it.

    Each environment's entry has these keys:
        rows: A digest of its main data.
        heldOut: The hashes of its held-out tasks, in base64.
        carvedOut: Whether the held-out tasks come from the main data, and not from separate data.
        inherited: The indices of the tasks that this run's own origin was trained on, if there are any.
    """
    history = {}
    for name, splits in _with_hashed_tasks(splits_by_name).items():
        held_out_hashes = _held_out_hashes(splits)[:MAX_LISTED_HELD_OUT_TASKS].astype("<i8")
        history[name] = {
            "rows": _main_data_digest(splits),
            "heldOut": base64.b64encode(held_out_hashes.tobytes()).decode(),
            "carvedOut": _holds_out_from_main_data(splits),
        }
        inherited = np.flatnonzero(_matches_any(splits.task_hashes, origin_hashes))
        if len(inherited):
            history[name]["inherited"] = index_sets.encode(inherited)
    return {TASK_HISTORY: history}


def trained_prompt_hashes(splits_by_name: Mapping[str, TaskSplits], origin_hashes: Hashes) -> Hashes:
    """Returns the distinct hashes of the training tasks' prompts, together with `origin_hashes`."""
    hashes = [
        splits.task_hashes[splits.train.indices, 0]
        for splits in splits_by_name.values()
        if isinstance(splits.train, TaskSubset)
    ]
    return np.unique(np.concatenate([origin_hashes, *hashes]))


def exclude_from_held_out(
    origin: Checkpoint | None, splits_by_name: dict[str, TaskSplits], only_evaluates: bool, notice: Notice
) -> tuple[dict[str, TaskSplits], Hashes]:
    """Returns splits that hold out none of the origin's training tasks, and the hashes of those training tasks.

    A job that `only_evaluates` is refused if that leaves it nothing to evaluate.
    """
    hashed_splits = _with_hashed_tasks(splits_by_name)
    if origin is None or not hashed_splits:
        return splits_by_name, _no_hashes()
    state = origin.manifest.state
    resumes = bool(state["from"].get("resume"))
    if TRAINING_TASKS not in state or (resumes and TASK_HISTORY not in state):
        _warn_about_earlier_release(origin, hashed_splits, resumes, notice)
        return splits_by_name, _no_hashes()

    trained_hashes, changed_environments = _origin_training_hashes(origin, hashed_splits, resumes, notice)
    result = dict(splits_by_name)
    for name, splits in hashed_splits.items():
        has_changed = name in changed_environments
        filtered = splitting.exclude_trained_from_held_out(splits, trained_hashes, splits.train)
        if _holds_out_from_main_data(filtered):
            filtered = replace(filtered, excluded_hashes=_held_out_hashes(filtered))
        if resumes and has_changed and _holds_out_from_main_data(splits) and splits.held_out and not filtered.held_out:
            raise Refusal(
                Reason.INVALID_DATA,
                f"The data of {name} has changed, and has none of the tasks that spec.from held out. "
                "Any other may have been trained on: give the environment an evalPath.",
            )
        if len(filtered.held_out) < len(splits.held_out):
            notice(
                f"{name} is evaluated on {len(filtered.held_out)} tasks instead of {len(splits.held_out)}: "
                f"the others {'may have been' if has_changed else 'were'} training tasks of spec.from."
            )
        result[name] = filtered
    if only_evaluates and _holds_out_any(splits_by_name) and not _holds_out_any(result):
        raise Refusal(
            Reason.INVALID_DATA,
            "Every task to evaluate was a training task of spec.from. Give an evalPath or a benchmark with other "
            "tasks. To score the training tasks, remove spec.from and name that run's export as the model.",
        )
    return result, trained_hashes


def _origin_training_hashes(
    origin: Checkpoint, splits_by_name: Mapping[str, TaskSplits], resumes: bool, notice: Notice
) -> tuple[Hashes, list[str]]:
    """Returns the hashes of all tasks that the origin may have trained on, and the environments whose data changed."""
    if is_supervised(origin):
        return warm_start.trained_prompts(origin), []
    manifest = origin.manifest
    training_bitmaps = manifest.state[TRAINING_TASKS]
    history = manifest.state.get(TASK_HISTORY, {})
    # The origin's data is looked up by digest, so it is found even in an environment with another name.
    splits_by_digest = {
        digest: splits for splits in splits_by_name.values() for digest in (splits.digest, _main_data_digest(splits))
    }
    hashes = [_no_hashes()]
    changed_environments = []
    for name, digest in manifest.data_digests.items():
        entry = history.get(name, {})
        same_data = splits_by_digest.get(entry.get("rows", digest))
        if same_data:
            bitmaps = [bitmap for bitmap in (training_bitmaps.get(name), entry.get("inherited")) if bitmap]
            hashes += [same_data.task_hashes[index_sets.decode(bitmap)].ravel() for bitmap in bitmaps]
        elif name in training_bitmaps:
            changed_environments.append(name)
            hashes.append(_possibly_trained_hashes(name, splits_by_name.get(name), entry, resumes, notice))
    return np.concatenate(hashes), changed_environments


def _possibly_trained_hashes(
    name: str, splits: TaskSplits | None, history_entry: Json, resumes: bool, notice: Notice
) -> Hashes:
    """Returns the hashes to treat as trained on, for an environment whose data has changed or that was removed.

    The origin's indices no longer apply, so every task counts unless the origin held it out. The exception is a fork
    whose data has none of the origin's held-out tasks, which is taken to be unrelated data. The user gets a notice
    whenever training tasks might be evaluated undetected.
    """
    if splits is not None:
        origin_held_out = np.frombuffer(base64.b64decode(history_entry.get("heldOut", "")), "<i8")
        was_held_out = _matches_any(splits.task_hashes, origin_held_out)
        # An environment that had an evalPath and is now a benchmark reads only the evalPath's files.
        has_training_data = bool(splits.train) or history_entry.get("carvedOut", False)
        if _holds_out_from_main_data(splits) and has_training_data and (resumes or was_held_out.any()):
            return splits.task_hashes[~was_held_out].ravel()
        if _matches_any(_held_out_hashes(splits), origin_held_out).all():
            return _no_hashes()
    notice(_unrecognised_tasks_message(f"{name} has other data than in spec.from"))
    return _no_hashes()


def _warn_about_earlier_release(
    origin: Checkpoint, splits_by_name: Mapping[str, TaskSplits], resumes: bool, notice: Notice
) -> None:
    """Warns that an origin without a record of its tasks may have been trained on this job's held-out tasks."""
    digests = origin.manifest.data_digests
    trained = [name for name in origin.manifest.trained if name in splits_by_name]
    # If the job resumes the origin with the same data, `resumed_tasks.restore_splits` finds its training tasks.
    if _holds_out_any(splits_by_name) and any(
        not resumes or splits_by_name[name].digest != digests[name] for name in trained
    ):
        notice(_unrecognised_tasks_message("spec.from was stored by an earlier release"))


def _unrecognised_tasks_message(cause: str) -> str:
    return f"{cause}, so its training tasks cannot be recognised. Make sure that none of them is evaluated."


def _with_hashed_tasks(splits_by_name: Mapping[str, TaskSplits]) -> dict[str, TaskSplits]:
    """Returns the environments whose tasks are read from data, and so have hashes, unlike tasks that are only seeds."""
    return {name: splits for name, splits in splits_by_name.items() if isinstance(splits.held_out, TaskSubset)}


def _holds_out_any(splits_by_name: Mapping[str, TaskSplits]) -> bool:
    return any(len(splits.held_out) for splits in splits_by_name.values())


def _holds_out_from_main_data(splits: TaskSplits) -> bool:
    """Whether the held-out tasks are a part of the main data, and not separate data such as an evalPath."""
    return isinstance(splits.held_out, TaskSubset) and splits.held_out.tasks is splits.all_tasks


def _held_out_hashes(splits: TaskSplits) -> Hashes:
    assert isinstance(splits.held_out, TaskSubset)
    source_hashes = splits.task_hashes if _holds_out_from_main_data(splits) else splits.excluded_hashes
    return source_hashes[splits.held_out.indices]


def _matches_any(task_hashes: Hashes, wanted: Hashes) -> NDArray[np.bool_]:
    """Returns, for each task, whether the hash of its prompt or of its raw content is in `wanted`."""
    return np.asarray(np.isin(task_hashes, wanted).any(axis=1))


def _main_data_digest(splits: TaskSplits) -> str:
    """Returns a digest of the main data's raw content. Unlike `splits.digest`, it ignores any evalPath."""
    content_hashes = splits.task_hashes[:, 1]
    return hashlib.sha256(content_hashes.astype("<i8").tobytes()).hexdigest()[:16]


def _no_hashes() -> Hashes:
    return np.zeros(0, np.int64)
