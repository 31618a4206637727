"""What the kinds of job that run the training loop have in common."""

import logging
import os
import shlex
from collections.abc import Callable

from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs import loop
from rljob.jobs.base import AttemptContext, JobKind, JobResult, Line, Notice, Plan, PlanT, SpecT, StackDump
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.runs.training_recorder import EpisodeTraits, TrainingRecorder
from rljob.storage.folder import RunFolder
from rljob.storage.layout import EXPORT_FOLDER
from rljob.usercode.bundle import CodeBundle
from rljob_api.outcome import Outcome
from rljob_api.spec import RLJobSpec
from rljob_api.status import RLJobStatus

log = logging.getLogger(__name__)


class TrainingKind(JobKind[SpecT, PlanT]):
    """A kind of job that runs `loop.train` for exactly spec.steps steps."""

    def check_resume(self, plan: PlanT, previous: PreviousRun, notice: Notice) -> None:
        previous.warn_about_training(plan.spec, plan.record(previous.record.name), notice)

    def required_steps(self, spec: RLJobSpec) -> int:
        return spec.steps

    def is_finished(self, spec: RLJobSpec, folder: RunFolder, status: RLJobStatus) -> bool:
        return status.step == spec.steps and (EXPORT_FOLDER in folder.names() or spec.mode != "train")

    def summarise(self, spec: RLJobSpec, outcome: Outcome, uri: str) -> list[Line]:
        evaluation = outcome.progress.evaluation if outcome.progress else None
        lines = []
        if evaluation:
            if not spec.steps and evaluation.last.pass_at:  # A run with steps has printed this with its last step.
                lines.append(Line(evaluation.last.describe_pass_at_k()))
            for name, benchmark in (evaluation.last.benchmarks or {}).items():
                lines.append(Line(f"Benchmark {name}: {benchmark.describe_all()}"))
        text = "Succeeded."
        if outcome.progress and outcome.progress.export:
            if evaluation:
                first, last = evaluation.first, evaluation.last
                text += f" Held-out {last.measure} went from {first.describe_measure()} to {last.describe_measure()}."
            text += f"\nThe trained model is in {os.path.join(uri, 'export')}"
        elif evaluation and evaluation.last.reward is None:
            text += f" Held-out loss is {evaluation.last.describe_measure()}."
        elif evaluation:
            text += (
                f" Held-out reward is {evaluation.last.describe()}, over {evaluation.last.counted_episodes} episodes."
            )
        else:
            text += f" The episodes are in {os.path.join(uri, 'episodes')}"
        lines.append(Line(text, "green"))
        progress = outcome.progress
        if progress and progress.suspect_tasks:
            lines.append(Line(progress.suspect_tasks.alert().message, "yellow"))
        best = progress.checkpoint.best if progress and progress.export and progress.checkpoint else None
        if best and evaluation and evaluation.best and evaluation.best.merit > evaluation.last.merit:
            command = f"rljob export {shlex.quote(uri)} --checkpoint best --output DIR"
            text = f"The best checkpoint is not the last: step {best.step} scored {evaluation.best.describe()}."
            lines.append(Line(f"{text} To export it: {command}", "yellow"))
        return lines


class TrainingRun:
    """A `RunningJob` that runs the training loop on actors."""

    def __init__(
        self,
        spec: RLJobSpec,
        recorder: TrainingRecorder,
        context: AttemptContext,
        create_job: Callable[[ActorSupervisor], loop.TrainingJob],
    ) -> None:
        self.recorder = recorder
        self._spec = spec
        self._context = context
        self._create_job = create_job
        self._supervisor: ActorSupervisor | None = None

    def run(self) -> JobResult:
        context = self._context
        self._supervisor = ActorSupervisor(context.start_runtime(self._spec), context.phases.mark_progress)
        job = self._create_job(self._supervisor)
        return JobResult(finished=loop.train(job, self.recorder, context.phases, context.requests))

    def dump_stacks(self) -> StackDump:
        return self._context.dump_stacks(self._supervisor.stacks if self._supervisor else dict)


def open_recorder(plan: Plan, bundle: CodeBundle, traits: EpisodeTraits, context: AttemptContext) -> TrainingRecorder:
    """Returns the run's recorder, restored to its newest checkpoint."""
    if bundle.credentials:
        log.info(
            "Checkpoints leave out the credential files %s. A fork that reads them needs spec.code.",
            ", ".join(bundle.credentials),
        )
    context.metrics.init_counters([environment.name for environment in plan.spec.environments if environment.weight])
    record = plan.record(context.launch.name)
    recorder = TrainingRecorder(
        plan.spec, record, context.folder, context.publish, context.phases.mark_progress, context.metrics.add, traits
    )
    recorder.open()
    return recorder
