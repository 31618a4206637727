"""Works out how an edit of the spec affects a resumed run's record, scores and learning rate.

All of it is derived by comparing the job with the checkpoint that it resumes.
"""

import json
from typing import Any

from rljob.algorithms import schedules
from rljob.runs import input_changes, input_files, spec_diff
from rljob.runs.spec_diff import Difference
from rljob.storage.checkpoints import Checkpoint, Manifest
from rljob.storage.full_record import FullRecord, RecordedChange
from rljob.usercode.bundle import is_same_code
from rljob_api.spec import RLJobSpec
from rljob_api.spec.editable import LOCATION_FIELDS, TUNABLE_FIELDS
from rljob_api.status import (
    MAX_CHANGED_FIELD_LENGTH,
    MAX_CHANGED_VALUE_LENGTH,
    MAX_LISTED_CHANGES,
    ChangeSummary,
    sanitize_text,
)

# The key under which a checkpoint's state stores the result of `learning_rate_scale`.
RATE_SCALE_KEY = "rateScale"
# An edit within these parts of the spec changes how the run is scored, unless it is within _SCORE_NEUTRAL_FIELDS.
_SCORING_FIELDS = ("evaluation", "environments", "model", "network", "code")
_SCORE_NEUTRAL_FIELDS = (
    "evaluation.every",
    "evaluation.video",
    *(path for path in TUNABLE_FIELDS if not path.endswith(".evaluation")),
)


def resumed_record(checkpoint: Checkpoint, record: FullRecord) -> FullRecord:
    """Returns the record that a resumed run stores, given the job's current `record`.

    Its list of edits is the checkpoint's, followed by the differences between the checkpoint and `record`.
    """
    before = checkpoint.manifest
    differences = differences_between(before, record)
    changes = list(before.changes)
    for difference in differences:
        change = RecordedChange(step=checkpoint.step, field=difference.field, old=difference.old, new=difference.new)
        changes = _add_change(changes, change)
    if checkpoint.is_origin:  # With from.resume the files may have been edited, so the job keeps its own fingerprints.
        files = record.input_files
    else:
        files = input_changes.merge_fingerprints(before.input_files, record.input_files)
    scores_since = checkpoint.step + 1 if _changes_scoring(before, record, differences) else before.scores_since
    return record.updated(changes=changes, input_files=files, scores_since=scores_since)


def differences_between(before: FullRecord, now: FullRecord) -> list[Difference]:
    """Returns the settings, data and files in which two records differ. A file that has only moved does not differ."""
    differences = [
        difference
        for difference in spec_diff.between(before.spec, now.spec)
        if not difference.is_within((*LOCATION_FIELDS, "from"))
    ]
    for name, new_digest in now.data_digests.items():
        old_digest = before.data_digests.get(name, new_digest)
        # Raising a benchmark's weight from 0 makes it read other files, so its digest changes although no file has.
        if old_digest != new_digest and (name in before.trained) == (name in now.trained):
            field = f"{spec_diff.environment_field(name)}: data"
            differences.append(Difference(("environments",), field, old_digest, new_digest, name))
    environment_by_field = {spec_diff.environment_field(name): name for name in now.environments}
    files = input_changes.changed_files(before.input_files, now.input_files)
    for file in files:
        key = "environments" if file.part in environment_by_field else file.part.removeprefix("spec.")
        field = f"{file.part}: {file.name}"
        environment = environment_by_field.get(file.part)
        differences.append(Difference((key,), field, file.old_digest, file.new_digest, environment))
    old_code = before.resolved.code_digest
    new_code = now.resolved.code_digest
    if not is_same_code(old_code, new_code) and not any(file.part == input_files.CODE_PART for file in files):
        differences.append(Difference(("code",), f"{input_files.CODE_PART}: files", old_code, new_code))
    return differences


def learning_rate_scale(checkpoint: Checkpoint | None, spec: RLJobSpec) -> float:
    """Returns the factor on the learning rate schedule that keeps the rate from jumping when spec.steps is edited.

    An edit of the schedule itself resets the factor to 1.
    """
    if checkpoint is None:
        return 1.0
    before = checkpoint.manifest
    schedule = spec.algorithm.schedule
    if before.spec["algorithm"]["schedule"] != schedule.to_json():
        return 1.0
    scale: float = before.state.get(RATE_SCALE_KEY, 1.0)
    return scale * schedules.rescale_factor(
        schedule.name, schedule.warmup_steps, checkpoint.step, before.spec["steps"], spec.steps
    )


def summarise_changes(changes: list[RecordedChange]) -> list[ChangeSummary]:
    """Returns the most recent changes, shortened for the status."""
    return [
        ChangeSummary(
            step=change.step,
            field=sanitize_text(change.field, MAX_CHANGED_FIELD_LENGTH),
            old=format_value(change.old, MAX_CHANGED_VALUE_LENGTH),
            new=format_value(change.new, MAX_CHANGED_VALUE_LENGTH),
        )
        for change in changes[-MAX_LISTED_CHANGES:]
    ]


def format_value(value: Any, max_length: int) -> str:
    """Formats the value of a spec field for the log or the status."""
    return "unset" if value is None else sanitize_text(json.dumps(value).strip('"'), max_length)


def _add_change(changes: list[RecordedChange], change: RecordedChange) -> list[RecordedChange]:
    """Returns `changes` with `change` appended.

    Two changes of a field with no step between them are merged into one, or dropped if the second undoes the first.
    """
    first = next((other for other in changes if (other.step, other.field) == (change.step, change.field)), change)
    others = [other for other in changes if other is not first]
    return others if first.old == change.new else [*others, change.updated(old=first.old)]


def _changes_scoring(before: Manifest, now: FullRecord, differences: list[Difference]) -> bool:
    """Returns whether the differences make later evaluations incomparable with those that the run already has."""
    if before.progress.evaluation is None:
        return False
    environments = _scored_environments(now)
    return environments != _scored_environments(before) or any(
        difference.is_within(_SCORING_FIELDS)
        and not difference.is_within(_SCORE_NEUTRAL_FIELDS)
        and difference.environment in (None, *environments)
        for difference in differences
    )


def _scored_environments(record: FullRecord) -> set[str]:
    """Returns the names of the environments on which spec.evaluation.metric is measured."""
    environment = record.spec["evaluation"]["metric"].rpartition("/")[0]
    return {environment} if environment else set(record.weights or record.environments)
