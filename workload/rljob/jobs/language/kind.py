"""The `JobKind` of language-model jobs."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rljob import machine
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs import training
from rljob.jobs.base import AttemptContext, ExportOptions, JobDescription, JobInputs, Notice, RunningJob
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.runs.training_recorder import EpisodeTraits
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob.storage.layout import EXPORT_FOLDER, REFERENCE_FOLDER
from rljob.storage.origin import copy_origin
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.reasons import Reason
from rljob_api.spec import LanguageSpec, RLJobSpec
from rljob_api.spec.teacher import TEACHER_KEY
from rljob_api.status import Resolved, RLJobStatus

if TYPE_CHECKING:
    from rljob.jobs.language.plan import LanguagePlan


class LanguageKind(training.TrainingKind[LanguageSpec, "LanguagePlan"]):
    """Checks, plans and starts jobs that train, evaluate or sample a language model. See `JobKind` for the methods."""

    def complete(self, spec: RLJobSpec, origin: Checkpoint | None, scratch: Path) -> LanguageSpec:
        completed = fork.inherit(spec, origin, scratch, _inherited_model)
        if origin and spec.from_ and spec.from_.resume:
            completed |= _resumed_teacher(completed, origin)
        language_spec = validate(LanguageSpec, completed, "spec")
        lora = language_spec.model.lora
        if language_spec.mode == "rollout" and lora and lora.adapter:
            raise Refusal(
                Reason.INVALID_SPEC,
                "spec.model.lora.adapter needs a trainer, which mode rollout lacks. Name a merged model instead.",
            )
        if language_spec.is_supervised and "metric" not in language_spec.evaluation.model_fields_set:
            return language_spec.updated(evaluation=language_spec.evaluation.updated(metric="loss"))
        return language_spec.without_unused_parts

    def check(self, spec: LanguageSpec, inputs: JobInputs, previous: PreviousRun | None) -> LanguagePlan:
        from rljob.jobs.language import preflight

        return asyncio.run(preflight.check(spec, inputs, previous))

    def check_resume(self, plan: LanguagePlan, previous: PreviousRun, notice: Notice) -> None:
        from rljob.jobs.language import resumed_tasks

        if previous.checkpoint:
            # Only the notices and refusals matter here. Each attempt restores the splits for itself.
            resumed_tasks.restore_splits(plan, previous.checkpoint, notice)
        super().check_resume(plan, previous, notice)

    def check_this_machine(self, plan: LanguagePlan) -> None:
        from rljob.jobs.language import fit_checks, frozen_memory

        hosted_bytes = frozen_memory.min_host_bytes(plan.frozen.values())
        fit_checks.require_fit_on_this_machine(
            plan.memory_inputs, machine.memory_bytes(), plan.model.free_download_bytes(), hosted_bytes
        )

    def copy_inputs(self, plan: LanguagePlan, folder: RunFolder) -> None:
        for name, environment in plan.environments.items():
            environment.copy_inputs(plan.splits[name], folder)
        if plan.reference and plan.reference is not plan.origin:
            copy_origin(plan.reference, folder, REFERENCE_FOLDER)

    def plan(self, spec: LanguageSpec, inputs: JobInputs, expected: Resolved) -> LanguagePlan:
        from rljob.jobs.language import plan

        return plan.read(spec, inputs.workspace, inputs.notice, inputs.bundle, expected, inputs.origin)

    def headline(self, plan: LanguagePlan) -> str:
        from rljob.jobs.language import report

        return report.headline(plan)

    def describe(self, plan: LanguagePlan) -> JobDescription:
        from rljob.jobs.language import report

        return report.describe(plan)

    def first_prompts(self, plan: LanguagePlan) -> dict[str, str]:
        return {name: plan.chat.as_model_reads(check.rendered) for name, check in plan.checks.items()}

    def is_finished(self, spec: RLJobSpec, folder: RunFolder, status: RLJobStatus) -> bool:
        if not super().is_finished(spec, folder, status):
            return False
        if spec.mode != "train" or not (spec.model and spec.model.lora):
            return True
        is_merged = "config.json" in folder.names(EXPORT_FOLDER)
        return is_merged == spec.model.lora.merge

    def export(self, checkpoint: Checkpoint, options: ExportOptions, notice: Notice) -> Iterable[PendingFile]:
        from rljob.jobs.language import checkpoint_export

        return checkpoint_export.files_of(checkpoint, options)

    def start(self, plan: LanguagePlan, context: AttemptContext) -> RunningJob:
        from rljob.jobs.language.job import LanguageJob, RolloutJob
        from rljob.jobs.language.supervised_job import SupervisedJob

        broker = context.start_sandboxes(plan.spec)
        job_class = SupervisedJob if plan.spec.is_supervised else LanguageJob
        if plan.spec.mode == "rollout":
            job_class = RolloutJob

        def create_job(supervisor: ActorSupervisor) -> LanguageJob:
            return job_class(
                plan, broker, context.phases, supervisor, context.degraded, context.folder, recorder.suspects
            )

        environments = plan.environments.values()
        changes = [change for environment in environments for change in environment.changes_since_first_rules()]
        has_rewards = any(settings.has_rewards for settings in plan.spec.environments if settings.weight)
        reports_loss = plan.spec.is_supervised or (plan.spec.mode == "train" and not has_rewards)
        traits = EpisodeTraits(reports_loss=reports_loss, changes_since_first_rules=changes)
        recorder = training.open_recorder(plan, plan.bundle, traits, context)
        return training.TrainingRun(plan.spec, recorder, context, create_job)


def _inherited_model(written: Json, origin: Checkpoint) -> Json:
    """Returns a fork's `model` field: its own or else its origin's, pinned to the commit that the origin used."""
    written_model = written.get("model")
    origin_model = origin.manifest.spec["model"]
    if written_model is None and origin_model.get("trustRemoteCode"):
        raise Refusal(
            Reason.INVALID_SPEC,
            f"spec.from names a model that brings its own code, {origin_model['name']}. "
            "If you trust that code, give spec.model with trustRemoteCode yourself.",
        )
    model = written_model or origin_model
    commit = origin.manifest.resolved.revision
    sets_revision = written_model is not None and "revision" in written_model
    if commit and model["name"] == origin_model["name"] and not sets_revision:
        model = model | {"revision": commit}
    return {"model": model}


def _resumed_teacher(completed: Json, origin: Checkpoint) -> Json:
    """Returns the `teacher` field of a job with from.resume, if it has one, pinned to the commit that the origin used.

    The origin's teacher is not inherited if it has engines, which the operator would not know of, or brings code.
    """
    origin_teacher = origin.manifest.spec.get("teacher")
    if not origin_teacher:
        return {}
    same_algorithm = completed["algorithm"]["name"] == origin.manifest.spec["algorithm"]["name"]
    can_inherit = same_algorithm and not (origin_teacher.get("inference") or origin_teacher.get("trustRemoteCode"))
    teacher = completed.get("teacher") or (origin_teacher if can_inherit else None)
    if not teacher:
        return {}
    commit = origin.manifest.resolved.frozen_models[TEACHER_KEY].revision
    sets_revision = "revision" in completed.get("teacher", {})
    if commit and teacher["name"] == origin_teacher["name"] and not sets_revision:
        teacher = teacher | {"revision": commit}
    return {"teacher": teacher}
