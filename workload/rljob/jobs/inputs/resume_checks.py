"""A run goes on only with the inputs that it started with, and with the edits that spec/editable.py allows."""

from collections.abc import Collection, Sequence

from rljob_api.reasons import Reason

from rljob.runs import input_files, spec_diff
from rljob.runs.spec_diff import Difference
from rljob.storage.full_record import FullRecord, InputFiles
from rljob.usercode.bundle import is_same_code
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec import LanguageSpec, RLJobSpec
from rljob_api.spec.editable import EDITABLE, FIXED
from rljob_api.status import Progress, Resolved

ADVICE = "Undo that, or go on from this run in a new job or folder, with from: {..., resume: true}."
# These would alter the results of a job in mode evaluate, which is not run again once it has finished.
_DECIDES_RESULTS = ("evaluation", "environments[].evaluation", "environments[].weight")
# How the built-in rewards took a row's answer under the first edition of the rules.
FIRST_RULES: dict[str, Json] = {
    "exact": {"literal": True},
    "regex": {"literal": True, "answerIsPattern": True},
    "choice": {"key": "firstThatFits"},
}


def require_same_inputs(before: Resolved, now: Resolved, spec: RLJobSpec) -> None:
    """Compares what an attempt finds with what the preflight found for the same spec."""
    digests = zip(spec.environments, before.data_digests, now.data_digests, strict=False)
    _refuse(_changed_inputs(before, now, spec, [environment.name for environment, old, new in digests if old != new]))


def require_same_run(
    before: FullRecord, now: FullRecord, spec: RLJobSpec, uri: str, tried: Collection[str] = ()
) -> None:
    """`tried` names the environments of the last attempt, which may have added a benchmark and saved nothing."""
    evaluates = before.spec["mode"] == "evaluate"
    fixed = list(before.environments) if evaluates else before.trained
    for difference in spec_diff.between(before.spec, now.spec):
        if not _is_allowed(difference, fixed, evaluates, tried):
            advice = "Undo that, or use a new job or folder." if evaluates or spec.entrypoint else ADVICE
            raise Refusal(Reason.INPUT_CHANGED, f"{uri} holds a run in which {_described(difference)}. {advice}")
    other_data = [name for name in fixed if before.data_digests.get(name) != now.data_digests.get(name)]
    changed = _changed_inputs(before.resolved, now.resolved, spec, other_data)
    _refuse(changed, input_files.changed(before.input_files, now.input_files))


def require_same_files(before: InputFiles, now: InputFiles) -> None:
    _refuse([], input_files.changed(before, now))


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


def _changed_inputs(before: Resolved, now: Resolved, spec: RLJobSpec, other_data: Collection[str]) -> list[str]:
    changed = [f"the {'spaces' if spec.is_control else 'data'} of environment {name}" for name in other_data]
    changed += ["the code"] * (not is_same_code(before.code_digest, now.code_digest))
    changed += ["the model"] * (before.model_digest != now.model_digest)
    return changed


def _refuse(inputs: list[str], files: Sequence[input_files.ChangedFile] = ()) -> None:
    """Refuses the job if any input or file has changed."""
    named = [*map(str, files[:3]), *([f"so did {len(files) - 3} more files"] if len(files) > 3 else [])]
    parts = [f"{' and '.join(inputs)} changed" if inputs else "", ", ".join(named)]
    if inputs or files:
        raise Refusal(Reason.INPUT_CHANGED, f"Since the run started, {': '.join(filter(None, parts))}. {ADVICE}")


def scoring_changed(spec: RLJobSpec, progress: Progress) -> str | None:
    """What to tell the owner of a run whose `progress` was scored under the first edition of the rules."""
    datasets = [environment.dataset for environment in spec.environments if environment.dataset]
    stricter = {reward.name for dataset in datasets for reward in dataset.rewards if reward.checks_answer}
    changes = [f"the {name} reward judges more strictly" for name in sorted(filter(None, stricter))]
    if any(dataset.success_labels != dataset.reward_labels[:1] for dataset in datasets):
        changes.append("the first reward no longer decides success")
    if spec.benchmarks:
        changes.append("environments of weight 0 are left out of the held-out reward")
    if (scores := progress.evaluation) and any(
        score and score.faulted for score in (scores.first, scores.last, scores.best)
    ):
        changes.append("a held-out episode on which your code fails counts as a failure")
    if not changes:
        return None
    return (
        f"Scores are computed otherwise than up to step {progress.step}, which an earlier release ran: "
        f"{'; '.join(changes)}. Earlier figures, and a best checkpoint chosen by them, may not compare."
    )


def scored_as_it_was_meant(spec: LanguageSpec, rules: int) -> LanguageSpec:
    """The spec with the settings that a run of the first rules would now need, since its own cannot be changed."""
    if rules > 1:
        return spec
    environments = []
    for environment in spec.environments:
        if dataset := environment.dataset:
            rewards = [
                reward.but(config=FIRST_RULES.get(reward.name or "", {}) | reward.config) for reward in dataset.rewards
            ]
            if "pass@" in spec.evaluation.metric and not dataset.success_labels:
                rewards[0] = rewards[0].but(success=True)
            environment = environment.but(dataset=dataset.but(rewards=rewards))
        environments.append(environment)
    return spec.but(environments=environments)
