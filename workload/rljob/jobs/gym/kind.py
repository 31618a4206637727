"""The `JobKind` of Gymnasium and PettingZoo jobs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs import training
from rljob.jobs.base import AttemptContext, ExportOptions, JobDescription, JobInputs, Notice, RunningJob
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs.training_recorder import EpisodeTraits
from rljob.storage.backend import PendingFile
from rljob.storage.checkpoints import Checkpoint
from rljob_api.base import Json
from rljob_api.errors import Refusal, validate
from rljob_api.reasons import Reason
from rljob_api.spec import GymSpec, RLJobSpec
from rljob_api.status import Resolved

if TYPE_CHECKING:
    from rljob.jobs.gym.plan import GymPlan

TRAITS = EpisodeTraits(has_tokens=False, may_outlast_run=True, evaluation_is_isolated=True)


class GymKind(training.TrainingKind[GymSpec, "GymPlan"]):
    """Trains small networks with PPO on Gymnasium or PettingZoo environments."""

    data_noun = "spaces"

    def complete(self, spec: RLJobSpec, origin: Checkpoint | None, scratch: Path) -> GymSpec:
        return validate(GymSpec, fork.inherit(spec, origin, scratch, _inherited_network), "spec")

    def check(self, spec: GymSpec, inputs: JobInputs, previous: PreviousRun | None) -> GymPlan:
        from rljob.jobs.gym import plan

        return plan.make_plan(
            spec, inputs, expected=None, paused=previous.paused_environments(spec) if previous else []
        )

    def plan(self, spec: GymSpec, inputs: JobInputs, expected: Resolved) -> GymPlan:
        from rljob.jobs.gym import plan

        return plan.make_plan(spec, inputs, expected, expected.paused)

    def headline(self, plan: GymPlan) -> str:
        from rljob.jobs.gym import report

        return report.headline(plan)

    def describe(self, plan: GymPlan) -> JobDescription:
        from rljob.jobs.gym import report

        return report.describe(plan)

    def export(self, checkpoint: Checkpoint, options: ExportOptions, notice: Notice) -> Iterable[PendingFile]:
        """Plans a fork of the checkpoint, because only the environments know their spaces."""
        from rljob.jobs.gym import checkpoint_export

        if options != ExportOptions():
            raise Refusal(Reason.INVALID_OPTION, "--merge, --model and --trust-remote-code are for a language model.")
        written = validate(
            RLJobSpec, {"mode": "evaluate", "from": {"path": checkpoint.folder.backend.location}}, "spec"
        )
        workspace = Workspace(Path.cwd(), local=True, check_only=True)
        with tempfile.TemporaryDirectory(prefix="rljob-code-") as scratch:
            spec = self.complete(written, checkpoint, Path(scratch, "inherited"))
            bundle = replace(workspace.bundle(spec), pins=tuple(checkpoint.manifest.resolved.requirements))
            inputs = JobInputs(workspace, bundle, None, Path(scratch), notice)
            plan = self.plan(spec, inputs, checkpoint.manifest.resolved)
            return checkpoint_export.files_of(checkpoint, plan, inputs)

    def start(self, plan: GymPlan, context: AttemptContext) -> RunningJob:
        from rljob.jobs.gym.job import GymJob

        def create_job(supervisor: ActorSupervisor) -> GymJob:
            return GymJob(plan, context.phases, supervisor, context.degraded, context.folder)

        recorder = training.open_recorder(plan, plan.bundle, TRAITS, context)
        return training.TrainingRun(plan.spec, recorder, context, create_job)


def _inherited_network(written: Json, origin: Checkpoint) -> Json:
    """Returns a fork's `network` field: its own, or else its origin's."""
    return {"network": written.get("network", origin.manifest.spec["network"])}
