"""The `JobKind` of Gymnasium and PettingZoo jobs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs import training
from rljob.jobs.base import AttemptContext, JobDescription, JobInputs, RunningJob
from rljob.jobs.inputs import fork
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.runs.training_recorder import EpisodeTraits
from rljob.storage.checkpoints import Checkpoint
from rljob_api.base import Json
from rljob_api.errors import validate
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

    def start(self, plan: GymPlan, context: AttemptContext) -> RunningJob:
        from rljob.jobs.gym.job import GymJob

        def create_job(supervisor: ActorSupervisor) -> GymJob:
            return GymJob(plan, context.phases, supervisor, context.degraded, context.folder)

        recorder = training.open_recorder(plan, plan.bundle, TRAITS, context)
        return training.TrainingRun(plan.spec, recorder, context, create_job)


def _inherited_network(written: Json, origin: Checkpoint) -> Json:
    """Returns a fork's `network` field: its own, or else its origin's."""
    return {"network": written.get("network", origin.manifest.spec["network"])}
