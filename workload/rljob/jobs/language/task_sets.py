"""Keeps a run to the training tasks that it started with, whatever is later held out or added as a benchmark."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from rljob.envs import splitting
from rljob.envs.splitting import Indices
from rljob.envs.tasks import TaskSplits, TaskSubset
from rljob.jobs.language import index_sets
from rljob.jobs.language.plan import LanguagePlan
from rljob.runs import edits, spec_diff
from rljob.storage.checkpoints import Checkpoint, Manifest
from rljob.storage.origin import TRAINING_TASKS
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.reasons import Reason
from rljob_api.spec import EnvironmentSpec, EvaluationSpec
from rljob_api.spec.editable import LOCATION_FIELDS


def state(supplies: Mapping[str, TaskSplits]) -> Json:
    """For a checkpoint: each environment's training tasks, as a compressed bitmap over all of its tasks."""
    return {TRAINING_TASKS: {name: index_sets.encode(indices) for name, indices in _training_tasks(supplies).items()}}


def with_same_data(plan: LanguagePlan, before: Manifest) -> list[str]:
    """The environments that were trained on, and whose data is still the same."""
    return [name for name in before.trained if plan.supplies[name].digest == before.data_digests[name]]


def continued(plan: LanguagePlan, checkpoint: Checkpoint, notice: Callable[[str], None]) -> dict[str, TaskSplits]:
    """The plan's supplies, with the checkpoint's training tasks, and with none of those held out."""
    before = checkpoint.manifest
    if TRAINING_TASKS in before.state:
        stored = {name: index_sets.decode(text) for name, text in before.state[TRAINING_TASKS].items()}
    else:
        stored = _recomputed(plan, checkpoint)
    kept = {name: stored[name] for name in with_same_data(plan, before) if name in stored}
    if not kept:
        return plan.supplies
    hashes = np.concatenate([plan.supplies[name].task_hashes[indices].ravel() for name, indices in kept.items()])
    supplies = {}
    for name, supply in plan.supplies.items():
        usable = plan.offered[name].train if name in kept else None
        supplies[name] = splitting.exclude_trained_from_held_out(supply, hashes, usable)
        if (count := len(supplies[name].held_out)) < len(supply.held_out):
            notice(
                f"{name} is evaluated on {count} tasks instead of {len(supply.held_out)}: "
                "the others have been training tasks since the run started."
            )
    for name, indices in kept.items():
        if checkpoint.is_origin and _may_lose_tasks(name, plan, before):
            indices = _still_usable(name, indices, plan, notice)
        supplies[name] = replace(supplies[name], train=TaskSubset(supplies[name].all_tasks, indices))
    return supplies


def _may_lose_tasks(name: str, plan: LanguagePlan, before: Manifest) -> bool:
    """Whether prompts may have become too long, or rewards unable to score some rows."""
    definition = f"environments[].{plan.environments[name].spec_field}"
    return any(
        difference.is_within(("model", "sampling", "code", definition)) and difference.environment in (None, name)
        for difference in edits.differences_between(before, plan.record(before.name))
    )


def _still_usable(name: str, indices: Indices, plan: LanguagePlan, notice: Callable[[str], None]) -> Indices:
    usable: Indices = np.intersect1d(indices, _training_tasks(plan.offered)[name])
    if len(usable) == 0:
        raise Refusal(
            Reason.INVALID_DATA, f"None of the training tasks of {name} in spec.from can be used by this job."
        )
    if len(usable) < len(indices):
        notice(f"{name}: this job cannot use {len(indices) - len(usable)} training tasks, so the rest get a new order.")
    return usable


def _recomputed(plan: LanguagePlan, checkpoint: Checkpoint) -> dict[str, Indices]:
    """For a checkpoint that does not list its training tasks, reads the data as that checkpoint's spec did."""
    before = checkpoint.manifest
    now = plan.record(before.name)
    edited = [
        difference
        for difference in spec_diff.between(before.spec, now.spec)
        if not difference.is_within(LOCATION_FIELDS)
    ]
    if before.data_digests == now.data_digests and not any(
        difference.is_within(("evaluation", "environments")) for difference in edited
    ):
        return _training_tasks(plan.supplies)
    try:
        supplies = _read_as_before(plan, before, {difference.environment for difference in edited})
    except Refusal:
        supplies = {}
    if {name: supply.digest for name, supply in supplies.items()} == before.data_digests:
        return _training_tasks(splitting.exclude_held_out_from_training(supplies, lambda text: None))
    if checkpoint.is_origin:
        return _training_tasks(plan.supplies)
    raise Refusal(
        Reason.INPUT_CHANGED,
        f"{checkpoint.saved.uri} is from an earlier release, so its training tasks can be found only with the data "
        "that its benchmarks had then. Put that data back until the run has saved another checkpoint.",
    )


def _read_as_before(plan: LanguagePlan, before: Manifest, edited: set[str | None]) -> dict[str, TaskSplits]:
    current = {environment.name: environment for environment in plan.spec.environments}
    environments = []
    for name, settings in before.environments.items():
        environment = validate(EnvironmentSpec, settings, spec_diff.environment_field(name))
        if name in before.trained or name not in edited:  # Its files may have moved.
            environment = current[name].updated(weight=environment.weight, evaluation=environment.evaluation)
        environments.append(environment)
    spec = plan.spec.updated(
        environments=environments, evaluation=validate(EvaluationSpec, before.spec["evaluation"], "spec.evaluation")
    )
    tool_tokens = dict(zip(before.environments, before.resolved.tool_tokens, strict=False))
    return plan.read_supplies(spec, tool_tokens, lambda text: None)


def _training_tasks(supplies: Mapping[str, TaskSplits]) -> dict[str, Indices]:
    trained = {name: supply.train for name, supply in supplies.items()}
    return {name: tasks.indices for name, tasks in trained.items() if isinstance(tasks, TaskSubset) and len(tasks)}
