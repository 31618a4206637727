"""Keeps a resumed run on the training tasks that it started with, whatever is later held out or added as a benchmark.

A run's position in its tasks is only a count, so it would lose its meaning if the set of training tasks changed.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from rljob.envs import splitting
from rljob.envs.splitting import Indices
from rljob.envs.tasks import TaskSplits, TaskSubset
from rljob.jobs.base import Notice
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


def checkpoint_state(splits_by_name: Mapping[str, TaskSplits]) -> Json:
    """Returns what a checkpoint stores of each environment's training tasks: a bitmap over all of its tasks."""
    bitmaps = {name: index_sets.encode(indices) for name, indices in _training_indices(splits_by_name).items()}
    return {TRAINING_TASKS: bitmaps}


def environments_with_same_data(plan: LanguagePlan, manifest: Manifest) -> list[str]:
    """Returns the names of the environments that a checkpoint was trained on, and whose data is unchanged."""
    return [name for name in manifest.trained if plan.splits[name].digest == manifest.data_digests[name]]


def restore_splits(plan: LanguagePlan, checkpoint: Checkpoint, notice: Notice) -> dict[str, TaskSplits]:
    """Returns the plan's splits, changed to train on the checkpoint's training tasks and to hold out none of those.

    An environment that is new, or whose data has changed, keeps the training tasks that it has in the plan.
    """
    manifest = checkpoint.manifest
    if TRAINING_TASKS in manifest.state:
        stored_indices = {name: index_sets.decode(bitmap) for name, bitmap in manifest.state[TRAINING_TASKS].items()}
    else:
        stored_indices = _recompute_training_indices(plan, checkpoint)
    training_indices = {
        name: stored_indices[name] for name in environments_with_same_data(plan, manifest) if name in stored_indices
    }
    if not training_indices:
        return plan.splits

    trained_hashes = np.concatenate(
        [plan.splits[name].task_hashes[indices].ravel() for name, indices in training_indices.items()]
    )
    restored = {}
    for name, splits in plan.splits.items():
        usable = plan.unfiltered_splits[name].train if name in training_indices else None
        restored[name] = splitting.exclude_trained_from_held_out(splits, trained_hashes, usable)
        held_out_count = len(restored[name].held_out)
        if held_out_count < len(splits.held_out):
            notice(
                f"{name} is evaluated on {held_out_count} tasks instead of {len(splits.held_out)}: "
                "the others have been training tasks since the run started."
            )
    for name, indices in training_indices.items():
        if checkpoint.is_origin and _may_have_lost_tasks(name, plan, manifest):
            indices = _drop_unusable(name, indices, plan, notice)
        restored[name] = replace(restored[name], train=TaskSubset(restored[name].all_tasks, indices))
    return restored


def _may_have_lost_tasks(name: str, plan: LanguagePlan, manifest: Manifest) -> bool:
    """Whether the job's settings differ in a way that can make an environment's tasks too long or unscorable."""
    definition_field = f"environments[].{plan.environments[name].spec_field}"
    return any(
        difference.is_within(("model", "sampling", "code", definition_field)) and difference.environment in (None, name)
        for difference in edits.differences_between(manifest, plan.record(manifest.name))
    )


def _drop_unusable(name: str, indices: Indices, plan: LanguagePlan, notice: Notice) -> Indices:
    """Returns those of the origin's training tasks that this job can use. Refuses the job if there are none."""
    usable: Indices = np.intersect1d(indices, _training_indices(plan.unfiltered_splits)[name])
    if len(usable) == 0:
        raise Refusal(
            Reason.INVALID_DATA, f"None of the training tasks of {name} in spec.from can be used by this job."
        )
    if len(usable) < len(indices):
        notice(f"{name}: this job cannot use {len(indices) - len(usable)} training tasks, so the rest get a new order.")
    return usable


def _recompute_training_indices(plan: LanguagePlan, checkpoint: Checkpoint) -> dict[str, Indices]:
    """Returns the training tasks of a checkpoint from an earlier release, which does not list them.

    If an edit could have changed them, the data is read again with the checkpoint's own spec.
    """
    manifest = checkpoint.manifest
    current = plan.record(manifest.name)
    differences = [
        difference
        for difference in spec_diff.between(manifest.spec, current.spec)
        if not difference.is_within(LOCATION_FIELDS)
    ]
    may_split_differently = any(difference.is_within(("evaluation", "environments")) for difference in differences)
    if manifest.data_digests == current.data_digests and not may_split_differently:
        return _training_indices(plan.splits)
    try:
        old_splits = _read_with_old_spec(plan, manifest, {difference.environment for difference in differences})
    except Refusal:
        old_splits = {}
    if {name: splits.digest for name, splits in old_splits.items()} == manifest.data_digests:
        return _training_indices(splitting.exclude_held_out_from_training(old_splits, notice=lambda text: None))
    if checkpoint.is_origin:
        return _training_indices(plan.splits)
    raise Refusal(
        Reason.INPUT_CHANGED,
        f"{checkpoint.saved.uri} is from an earlier release, so its training tasks can be found only with the data "
        "that its benchmarks had then. Put that data back until the run has saved another checkpoint.",
    )


def _read_with_old_spec(
    plan: LanguagePlan, manifest: Manifest, edited_environments: set[str | None]
) -> dict[str, TaskSplits]:
    """Reads the tasks with the environments and evaluation settings that a checkpoint was saved with."""
    current_environments = {environment.name: environment for environment in plan.spec.environments}
    environments = []
    for name, settings in manifest.environments.items():
        environment = validate(EnvironmentSpec, settings, spec_diff.environment_field(name))
        if name in manifest.trained or name not in edited_environments:
            # The files may have moved, so take everything but the weight and the evaluation from the current spec.
            current = current_environments[name]
            environment = current.updated(weight=environment.weight, evaluation=environment.evaluation)
        environments.append(environment)
    evaluation = validate(EvaluationSpec, manifest.spec["evaluation"], "spec.evaluation")
    old_spec = plan.spec.updated(environments=environments, evaluation=evaluation)
    tool_tokens = dict(zip(manifest.environments, manifest.resolved.tool_tokens, strict=False))
    return plan.task_loader.read(old_spec, tool_tokens, notice=lambda text: None)


def _training_indices(splits_by_name: Mapping[str, TaskSplits]) -> dict[str, Indices]:
    """Returns the indices of each environment's training tasks, omitting those with none or with only seeds."""
    return {
        name: splits.train.indices
        for name, splits in splits_by_name.items()
        if isinstance(splits.train, TaskSubset) and len(splits.train)
    }
