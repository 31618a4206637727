"""A run goes on only with the inputs that it started with, and with the edits that spec/editable.py allows."""

from collections.abc import Collection

from rljob.runs import input_changes, input_files, spec_diff
from rljob.runs.spec_diff import Difference
from rljob.storage.full_record import FullRecord
from rljob.usercode.bundle import is_same_code
from rljob_api.errors import Refusal
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.spec.editable import EDITABLE, FIXED
from rljob_api.status import Resolved

# These would alter the results of a job in mode evaluate, which is not run again once it has finished.
_DECIDES_RESULTS = ("evaluation", "environments[].evaluation", "environments[].weight")


def require_same_inputs(before: Resolved, now: Resolved, spec: RLJobSpec, data_noun: str) -> None:
    """Compares what an attempt finds with what the preflight found for the same spec."""
    digests = zip(spec.environments, before.data_digests, now.data_digests, strict=False)
    other_data = [environment.name for environment, old, new in digests if old != new]
    input_changes.require_none(_changed_inputs(before, now, other_data, data_noun))


def require_same_run(
    before: FullRecord,
    now: FullRecord,
    uri: str,
    tried: Collection[str] = (),
    data_noun: str = "data",
    can_fork: bool = True,
) -> None:
    """`tried` names the environments of the last attempt, which may have added a benchmark and saved nothing."""
    evaluates = before.spec["mode"] == "evaluate"
    fixed = list(before.environments) if evaluates else before.trained
    for difference in spec_diff.between(before.spec, now.spec):
        if not _is_allowed(difference, fixed, evaluates, tried):
            advice = (
                input_changes.FORK_ADVICE if can_fork and not evaluates else "Undo that, or use a new job or folder."
            )
            raise Refusal(Reason.INPUT_CHANGED, f"{uri} holds a run in which {_described(difference)}. {advice}")
    other_data = [name for name in fixed if before.data_digests.get(name) != now.data_digests.get(name)]
    changed = _changed_inputs(before.resolved, now.resolved, other_data, data_noun)
    input_changes.require_none(changed, input_files.changed(before.input_files, now.input_files))


def _is_allowed(difference: Difference, fixed: Collection[str], evaluates: bool, tried: Collection[str]) -> bool:
    """`fixed` names the environments that are no benchmarks."""
    if evaluates and difference.is_within(_DECIDES_RESULTS):
        return difference.is_within(("evaluation.every", "evaluation.video"))
    if difference.is_within(EDITABLE) or not difference.is_within(FIXED):
        return True
    if difference.environment is None or difference.environment in fixed or evaluates:
        return False
    is_added_with_weight = _is_whole_environment(difference) and difference.new and difference.new["weight"]
    return not is_added_with_weight or difference.environment in tried


def _is_whole_environment(difference: Difference) -> bool:
    return difference.keys == ("environments", spec_diff.ITEM)


def _described(difference: Difference) -> str:
    if not _is_whole_environment(difference):
        return f"{difference.field} is {difference.old!r:.80}, not {difference.new!r:.80}"
    if difference.new is None:
        return f"{difference.field} has been used, so it cannot be removed, though its weight may be 0"
    return f"there is no {difference.field}, and only an environment of weight 0 can be added to training"


def _changed_inputs(before: Resolved, now: Resolved, other_data: Collection[str], data_noun: str) -> list[str]:
    changed = [f"the {data_noun} of environment {name}" for name in other_data]
    changed += ["the code"] * (not is_same_code(before.code_digest, now.code_digest))
    changed += ["the model"] * (before.model_digest != now.model_digest)
    return changed
