"""Refuses to continue a run with other inputs than it started with, or after an edit that is not allowed.

`rljob_api.spec.editable` lists the fields that may be edited.
"""

from collections.abc import Collection

from rljob.runs import input_changes, spec_diff
from rljob.runs.spec_diff import Difference
from rljob.storage.full_record import FullRecord
from rljob.usercode.bundle import is_same_code
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.spec.editable import EDITABLE_FIELDS, IMMUTABLE_PARTS
from rljob_api.status import Resolved

# An edit of these would alter the results of a job in mode evaluate, which is not run again once it has finished.
_EVALUATION_FIELDS = ("evaluation", "environments[].evaluation", "environments[].weight")


def require_same_inputs(before: Resolved, now: Resolved, spec: RLJobSpec, data_noun: str) -> None:
    """Refuses an attempt that finds other data, code or another model than the preflight found for the same spec."""
    digests = zip(spec.environments, before.data_digests, now.data_digests, strict=False)
    changed_environments = [environment.name for environment, old, new in digests if old != new]
    input_changes.require_none(_describe_changed_inputs(before, now, changed_environments, data_noun))


def require_same_run(
    before: FullRecord,
    now: FullRecord,
    uri: str,
    last_attempt_environments: Collection[str] = (),
    data_noun: str = "data",
    can_fork: bool = True,
) -> None:
    """Refuses a job, recorded as `now`, that cannot resume the run that is stored at `uri` and recorded as `before`.

    `last_attempt_environments` may include a benchmark that `before` lacks, if the attempt that added it saved nothing.
    `data_noun` and `can_fork` are the job kind's, and affect only the message.
    """
    only_evaluates = before.spec["mode"] == "evaluate"
    fixed_environments = list(before.environments) if only_evaluates else before.trained
    for difference in spec_diff.between(before.spec, now.spec):
        if not _is_allowed(difference, fixed_environments, only_evaluates, last_attempt_environments):
            suggests_fork = can_fork and not only_evaluates
            advice = input_changes.FORK_ADVICE if suggests_fork else "Undo that, or use a new job or folder."
            raise Refusal(Reason.INPUT_CHANGED, f"{uri} holds a run in which {_describe(difference)}. {advice}")
    changed_environments = [
        name for name in fixed_environments if before.data_digests.get(name) != now.data_digests.get(name)
    ]
    changed_inputs = _describe_changed_inputs(before.resolved, now.resolved, changed_environments, data_noun)
    input_changes.require_none(changed_inputs, input_changes.changed_files(before.input_files, now.input_files))


def _is_allowed(
    difference: Difference,
    fixed_environments: Collection[str],
    only_evaluates: bool,
    last_attempt_environments: Collection[str],
) -> bool:
    """Returns whether a run can resume despite `difference`.

    Environments other than `fixed_environments` are benchmarks, which can be added, changed and removed.
    """
    if only_evaluates and difference.is_within(_EVALUATION_FIELDS):
        return difference.is_within(("evaluation.every", "evaluation.video"))
    if difference.is_within(EDITABLE_FIELDS) or not difference.is_within(IMMUTABLE_PARTS):
        return True
    if difference.environment is None or difference.environment in fixed_environments or only_evaluates:
        return False
    is_added_with_weight = _is_whole_environment(difference) and difference.new and difference.new["weight"]
    return not is_added_with_weight or difference.environment in last_attempt_environments


def _is_whole_environment(difference: Difference) -> bool:
    """Returns whether the difference is that an environment was added or removed."""
    return difference.keys == ("environments", spec_diff.LIST_ITEM)


def _describe(difference: Difference) -> str:
    """Completes the sentence "The folder holds a run in which ..."."""
    if not _is_whole_environment(difference):
        return f"{difference.field} is {difference.old!r:.80}, not {difference.new!r:.80}"
    if difference.new is None:
        return f"{difference.field} has been used, so it cannot be removed, though its weight may be 0"
    return f"there is no {difference.field}, and only an environment of weight 0 can be added to training"


def _describe_changed_inputs(
    before: Resolved, now: Resolved, changed_environments: Collection[str], data_noun: str
) -> list[str]:
    descriptions = [f"the {data_noun} of environment {name}" for name in changed_environments]
    if not is_same_code(before.code_digest, now.code_digest):
        descriptions.append("the code")
    if before.model_digest != now.model_digest:
        descriptions.append("the model")
    for key, model in now.frozen_models.items():
        if key in before.frozen_models and before.frozen_models[key].digest != model.digest:
            descriptions.append(f"the frozen model {model.name}")
    return descriptions
