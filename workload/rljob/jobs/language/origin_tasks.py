"""Keeps the tasks that the checkpoint in spec.from was trained on out of a job's held-out tasks."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rljob.envs import splitting
from rljob.envs.tasks import TaskSplits, TaskSubset
from rljob.jobs.language import index_sets
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.origin import TASK_HISTORY, TRAINING_TASKS
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason

# Each takes 22 bytes in every checkpoint's manifest.
MOST_LISTED_HELD_OUT = 2048
Hashes = NDArray[np.int64]
Notice = Callable[[str], None]


def state(supplies: Mapping[str, TaskSplits], inherited: Hashes) -> Json:
    """For a checkpoint: what identifies each environment's rows and held-out tasks, and what its origin trained on."""
    history = {}
    for name, supply in _with_rows(supplies).items():
        listed = _held_out_hashes(supply)[:MOST_LISTED_HELD_OUT].astype("<i8")
        history[name] = {
            "rows": _rows_digest(supply),
            "heldOut": base64.b64encode(listed.tobytes()).decode(),
            "carvedOut": _is_carved_out(supply),
        }
        if len(indices := np.flatnonzero(_among(supply.task_hashes, inherited))):
            history[name]["inherited"] = index_sets.encode(indices)
    return {TASK_HISTORY: history}


def apart_from(
    origin: Checkpoint | None, offered: dict[str, TaskSplits], evaluates: bool, notice: Notice
) -> tuple[dict[str, TaskSplits], Hashes]:
    """The supplies with none of the origin's training tasks held out, and the hashes of those tasks."""
    with_rows = _with_rows(offered)
    if origin is None or not with_rows:
        return offered, np.zeros(0, np.int64)
    stored = origin.manifest.state
    resumes = bool(stored["from"].get("resume"))
    if TRAINING_TASKS not in stored or (resumes and TASK_HISTORY not in stored):
        _point_out_unlisted(origin, with_rows, resumes, notice)
        return offered, np.zeros(0, np.int64)
    trained, changed = _trained_on(origin, with_rows, resumes, notice)
    supplies = dict(offered)
    for name, supply in with_rows.items():
        kept = splitting.exclude_trained_from_held_out(supply, trained, supply.train)
        if _is_carved_out(kept):
            kept = replace(kept, excluded_hashes=_held_out_hashes(kept))
        if resumes and name in changed and _is_carved_out(supply) and supply.held_out and not kept.held_out:
            raise Refusal(
                Reason.INVALID_DATA,
                f"The data of {name} has changed, and has none of the tasks that spec.from held out. "
                "Any other may have been trained on: give the environment an evalPath.",
            )
        if len(kept.held_out) < len(supply.held_out):
            notice(
                f"{name} is evaluated on {len(kept.held_out)} tasks instead of {len(supply.held_out)}: "
                f"the others {'may have been' if name in changed else 'were'} training tasks of spec.from."
            )
        supplies[name] = kept
    if evaluates and _holds_out_any(offered) and not _holds_out_any(supplies):
        raise Refusal(
            Reason.INVALID_DATA,
            "Every task to evaluate was a training task of spec.from. Give an evalPath or a benchmark with other "
            "tasks. To score the training tasks, remove spec.from and name that run's export as the model.",
        )
    return supplies, trained


def _trained_on(
    origin: Checkpoint, supplies: Mapping[str, TaskSplits], resumes: bool, notice: Notice
) -> tuple[Hashes, list[str]]:
    """The hashes of what the origin may have trained on, and the environments whose rows have changed since."""
    before = origin.manifest
    training, history = before.state[TRAINING_TASKS], before.state.get(TASK_HISTORY, {})
    by_digest = {digest: supply for supply in supplies.values() for digest in (supply.digest, _rows_digest(supply))}
    found, changed = [np.zeros(0, np.int64)], []
    for name, digest in before.data_digests.items():
        entry = history.get(name, {})
        bitmaps = [bitmap for bitmap in (training.get(name), entry.get("inherited")) if bitmap]
        if same := by_digest.get(entry.get("rows", digest)):
            found += [same.task_hashes[index_sets.decode(bitmap)].ravel() for bitmap in bitmaps]
        elif name in training:
            changed.append(name)
            found.append(_not_known_to_be_unseen(name, supplies.get(name), entry, resumes, notice))
    return np.concatenate(found), changed


def _not_known_to_be_unseen(
    name: str, supply: TaskSplits | None, history: Json, resumes: bool, notice: Notice
) -> Hashes:
    """For changed rows, the hashes of all that were not held out. A fork's rows that share none are other data."""
    if supply is not None:
        held_out = np.frombuffer(base64.b64decode(history.get("heldOut", "")), "<i8")
        was_held_out = _among(supply.task_hashes, held_out)
        # An environment that had an evalPath and is now a benchmark reads only those files.
        has_training_rows = bool(supply.train) or history.get("carvedOut", False)
        if _is_carved_out(supply) and has_training_rows and (resumes or was_held_out.any()):
            return supply.task_hashes[~was_held_out].ravel()
        if _among(_held_out_hashes(supply), held_out).all():
            return np.zeros(0, np.int64)
    notice(_unchecked(f"{name} has other data than in spec.from"))
    return np.zeros(0, np.int64)


def _point_out_unlisted(origin: Checkpoint, supplies: Mapping[str, TaskSplits], resumes: bool, notice: Notice) -> None:
    digests = origin.manifest.data_digests
    trained = [name for name in origin.manifest.trained if name in supplies]
    # With the same data, task_sets.continued finds the training tasks of a run that goes on.
    if _holds_out_any(supplies) and any(not resumes or supplies[name].digest != digests[name] for name in trained):
        notice(_unchecked("spec.from was stored by an earlier release"))


def _unchecked(cause: str) -> str:
    return f"{cause}, so its training tasks cannot be recognised. Make sure that none of them is evaluated."


def _with_rows(supplies: Mapping[str, TaskSplits]) -> dict[str, TaskSplits]:
    return {name: supply for name, supply in supplies.items() if isinstance(supply.held_out, TaskSubset)}


def _holds_out_any(supplies: Mapping[str, TaskSplits]) -> bool:
    return any(len(supply.held_out) for supply in supplies.values())


def _is_carved_out(supply: TaskSplits) -> bool:
    return isinstance(supply.held_out, TaskSubset) and supply.held_out.tasks is supply.all_tasks


def _held_out_hashes(supply: TaskSplits) -> Hashes:
    assert isinstance(supply.held_out, TaskSubset)
    return (supply.task_hashes if _is_carved_out(supply) else supply.excluded_hashes)[supply.held_out.indices]


def _among(tasks: Hashes, hashes: Hashes) -> NDArray[np.bool_]:
    """For each task, whether its prompt or its row is among `hashes`."""
    return np.asarray(np.isin(tasks, hashes).any(axis=1))


def _rows_digest(supply: TaskSplits) -> str:
    """Unlike the supply's own digest, it does not depend on the files of evalPath."""
    return hashlib.sha256(supply.task_hashes[:, 1].astype("<i8").tobytes()).hexdigest()[:16]
