"""What an edit does to a run's record, its scores and its learning rate. All follows from the resumed checkpoint."""

import json
from typing import Any

from rljob.algorithms import schedules
from rljob.runs import input_files, spec_diff
from rljob.runs.spec_diff import Difference
from rljob.storage.checkpoints import Checkpoint, Manifest
from rljob.storage.full_record import FullRecord, RecordedChange
from rljob.usercode.bundle import is_same_code
from rljob_api.spec import RLJobSpec
from rljob_api.spec.editable import MOVABLE, TUNABLE
from rljob_api.status import CHANGED_FIELD_LENGTH, CHANGED_VALUE_LENGTH, KEPT_CHANGES, Change, plain

RATE_SCALE = "rateScale"
_DECIDES_SCORES = ("evaluation", "environments", "model", "network", "code")
_LEAVES_SCORES = (
    "evaluation.every",
    "evaluation.video",
    *(path for path in TUNABLE if not path.endswith(".evaluation")),
)


def carried_on(checkpoint: Checkpoint, record: FullRecord) -> FullRecord:
    """`record` with the checkpoint's history, and with all that differs from the checkpoint added to it."""
    before, step = checkpoint.manifest, checkpoint.step
    found = since(before, record)
    changes = list(before.changes)
    for difference in found:
        changes = _with(
            changes, RecordedChange(step=step, field=difference.field, old=difference.old, new=difference.new)
        )
    # A run that goes on from another may have mended files, and starts with the fingerprints of those.
    files = (
        record.input_files if checkpoint.is_origin else input_files.carried_on(before.input_files, record.input_files)
    )
    scores_since = step + 1 if _changes_scores(before, record, found) else before.scores_since
    return record.but(changes=changes, input_files=files, scores_since=scores_since)


def since(before: FullRecord, now: FullRecord) -> list[Difference]:
    """The settings, data and files that differ. A file that has only moved is the same."""
    found = [
        difference
        for difference in spec_diff.between(before.spec, now.spec)
        if not difference.is_within((*MOVABLE, "from"))
    ]
    for name, digest in now.data_digests.items():
        old = before.data_digests.get(name, digest)
        # A benchmark that gets a weight reads other files, without any of them having changed.
        if old != digest and (name in before.trained) == (name in now.trained):
            found.append(Difference(("environments",), f"{spec_diff.field_of(name)}: data", old, digest, name))
    owners = {spec_diff.field_of(name): name for name in now.environments}
    files = input_files.changed(before.input_files, now.input_files)
    for file in files:
        part = "environments" if file.part in owners else file.part.removeprefix("spec.")
        found.append(Difference((part,), f"{file.part}: {file.name}", file.old, file.new, owners.get(file.part)))
    old_code, new_code = before.resolved.code_digest, now.resolved.code_digest
    if not is_same_code(old_code, new_code) and not any(file.part == input_files.CODE for file in files):
        found.append(Difference(("code",), f"{input_files.CODE}: files", old_code, new_code))
    return found


def rate_scale(checkpoint: Checkpoint | None, spec: RLJobSpec) -> float:
    """The factor on the schedule by which a run whose `steps` were edited goes on from its last learning rate."""
    if checkpoint is None:
        return 1.0
    before, schedule = checkpoint.manifest, spec.algorithm.schedule
    if before.spec["algorithm"]["schedule"] != schedule.to_json():
        return 1.0
    scale: float = before.state.get(RATE_SCALE, 1.0)
    return scale * schedules.rescaling(
        schedule.name, schedule.warmup_steps, checkpoint.step, before.spec["steps"], spec.steps
    )


def newest(changes: list[RecordedChange]) -> list[Change]:
    """The last changes, short enough for the status."""
    return [
        Change(
            step=change.step,
            field=plain(change.field, CHANGED_FIELD_LENGTH),
            old=shown(change.old, CHANGED_VALUE_LENGTH),
            new=shown(change.new, CHANGED_VALUE_LENGTH),
        )
        for change in changes[-KEPT_CHANGES:]
    ]


def shown(value: Any, limit: int) -> str:
    return "unset" if value is None else plain(json.dumps(value).strip('"'), limit)


def _with(changes: list[RecordedChange], change: RecordedChange) -> list[RecordedChange]:
    """Two changes of a field with no step between them are one, or none if the second undoes the first."""
    first = next((other for other in changes if (other.step, other.field) == (change.step, change.field)), change)
    others = [other for other in changes if other is not first]
    return others if first.old == change.new else [*others, change.but(old=first.old)]


def _changes_scores(before: Manifest, now: FullRecord, found: list[Difference]) -> bool:
    if before.progress.evaluation is None:
        return False
    counted = _counted(now)
    return counted != _counted(before) or any(
        difference.is_within(_DECIDES_SCORES)
        and not difference.is_within(_LEAVES_SCORES)
        and difference.environment in (None, *counted)
        for difference in found
    )


def _counted(record: FullRecord) -> set[str]:
    """The environments on which evaluation.metric is measured."""
    named = record.spec["evaluation"]["metric"].rpartition("/")[0]
    return {named} if named else set(record.weights or record.environments)
