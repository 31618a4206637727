"""A run goes on only with the inputs that it started with."""

from collections.abc import Iterator
from typing import Any

from rljob.storage.folder import RunRecord
from rljob.telemetry.leaves import leaves
from rljob_api.base import Json
from rljob_api.errors import Refusal
from rljob_api.spec import LanguageSpec, RLJobSpec
from rljob_api.spec.editable import FIXED
from rljob_api.status import Progress, Resolved

# Files are compared by content, so they may move.
FREE = (
    "spec.evaluation.every",
    "spec.evaluation.video",
    "spec.model.name",
    "lora.merge",
    ".maxStaleness",
    ".path",
    ".evalPath",
    ".tasks.tests",
    ".timeout",
    ".concurrency",
)
# How the built-in rewards took a row's answer under the first edition of the rules.
FIRST_RULES: dict[str, Json] = {
    "exact": {"literal": True},
    "regex": {"literal": True, "answerIsPattern": True},
    "choice": {"key": "firstThatFits"},
}


def require_same_inputs(before: Resolved, now: Resolved, spec: RLJobSpec) -> None:
    changed = [
        f"the {'spaces' if environment.control else 'data'} of environment {environment.name}"
        for environment, old, new in zip(spec.environments, before.data_digests, now.data_digests, strict=False)
        if old != new
    ]
    changed += ["the code"] * (before.code_digest != now.code_digest)
    changed += ["the model"] * (before.model_digest != now.model_digest)
    if changed:
        raise Refusal(
            "InputChanged", f"Since the run started, {' and '.join(changed)} changed. Undo that, or start a new run."
        )


def require_same_run(before: RunRecord, now: RunRecord, spec: RLJobSpec, uri: str) -> None:
    for part in FIXED:
        for path, old, new in _differences(f"spec.{part}", before.spec.get(part), now.spec.get(part)):
            raise Refusal(
                "InputChanged",
                f"{uri} holds a run in which {path} is {old!r:.80}, not {new!r:.80}. "
                "Undo that, or choose another folder.",
            )
    require_same_inputs(before.resolved, now.resolved, spec)


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(f"{path}[{index}]", *pair)
    elif old != new and not path.endswith(FREE):
        yield path, old, new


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


def resolves_alike(before: RunRecord, spec: RLJobSpec) -> bool:
    model, code = before.spec.get("model", {}), before.spec.get("code", {})
    same_model = not spec.model or (model.get("name"), model.get("revision")) == (spec.model.name, spec.model.revision)
    return same_model and code.get("requirements", []) == (spec.code.requirements if spec.code else [])


def identity(record: RunRecord) -> Json:
    """What no resumed run can change. A folder without a checkpoint may start afresh with another."""
    settings = leaves({part: record.spec.get(part) for part in FIXED}, ".", "spec")
    # Not whatever is false or empty, or a field that a later release adds would make it another run.
    return {path: value for path, value in settings if value and not path.endswith(FREE)}
