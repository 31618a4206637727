"""The `JobKind` of jobs that run the user's own program in place of the training loop."""

import logging
import shlex
from pathlib import Path

from rljob.jobs.base import AttemptContext, JobInputs, JobKind, JobResult, Line, RunningJob, StackDump
from rljob.jobs.entrypoint import checks
from rljob.jobs.entrypoint.plan import EntrypointPlan
from rljob.jobs.entrypoint.process import EntrypointProcess
from rljob.jobs.entrypoint.recorder import EntrypointRecorder
from rljob.jobs.inputs.previous_run import PreviousRun
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import RunFolder
from rljob_api.outcome import Outcome
from rljob_api.spec import RLJobSpec
from rljob_api.status import Resolved, RLJobStatus

log = logging.getLogger(__name__)


class EntrypointKind(JobKind[RLJobSpec, EntrypointPlan]):
    """Runs spec.entrypoint on the job's Ray cluster, and stores what it reports through `rljob.client`."""

    can_be_forked = False
    unused_locally = ("pod",)  # `resources` sets how many CPUs the entrypoint's local Ray has.
    why_not_in_process = "spec.entrypoint is a Ray program, and needs Ray. Start it yourself"

    def complete(self, spec: RLJobSpec, origin: Checkpoint | None, scratch: Path) -> RLJobSpec:
        return spec

    def check(self, spec: RLJobSpec, inputs: JobInputs, previous: PreviousRun | None) -> EntrypointPlan:
        assert spec.entrypoint
        plan = EntrypointPlan(spec, spec.entrypoint, inputs.bundle)
        checks.check(plan, inputs.workspace, inputs.notice, inputs.scratch)
        return plan

    def plan(self, spec: RLJobSpec, inputs: JobInputs, expected: Resolved) -> EntrypointPlan:
        assert spec.entrypoint
        return EntrypointPlan(spec, spec.entrypoint, inputs.bundle)

    def headline(self, plan: EntrypointPlan) -> str:
        return f"Entrypoint: {shlex.join(plan.entrypoint.command)}"

    def start(self, plan: EntrypointPlan, context: AttemptContext) -> RunningJob:
        record = plan.record(context.launch.name)
        recorder = EntrypointRecorder(
            plan.spec,
            record,
            context.folder,
            context.publish,
            context.phases.mark_progress,
            context.metrics.add_reported,
        )
        recorder.open()
        return EntrypointRun(plan, recorder, context)

    def required_steps(self, spec: RLJobSpec) -> None:
        """Returns None, because the entrypoint counts its own steps."""

    def is_finished(self, spec: RLJobSpec, folder: RunFolder, status: RLJobStatus) -> bool:
        """Whether spec.steps is unchanged. The step reached is ignored, since an entrypoint may choose to end early."""
        record = folder.record()
        return record is not None and record.spec["steps"] == spec.steps

    def summarise(self, spec: RLJobSpec, outcome: Outcome, uri: str) -> list[Line]:
        sentences = ["Succeeded.", outcome.message, f"The run is in {uri}"]
        return [Line(" ".join(sentence for sentence in sentences if sentence), "green")]


class EntrypointRun:
    """A `RunningJob` that runs the entrypoint as a child process."""

    def __init__(self, plan: EntrypointPlan, recorder: EntrypointRecorder, context: AttemptContext) -> None:
        self.recorder = recorder
        self._plan = plan
        self._context = context
        self._process: EntrypointProcess | None = None

    def run(self) -> JobResult:
        context = self._context
        broker = context.start_sandboxes(self._plan.spec)
        context.start_runtime(self._plan.spec)
        self._process = EntrypointProcess(self._plan, context.workspace, context.phases, broker)
        stop_requested = context.requests.should_exit
        finished = self._process.run(self.recorder, context.launch.folder, context.scratch, stop_requested)
        unsaved = (
            self._process.save_outputs(self.recorder, context.folder)
            if finished
            else self.recorder.describe_unsaved_steps()
        )
        if unsaved:
            log.warning("%s", unsaved)
        return JobResult(finished, unsaved)

    def dump_stacks(self) -> StackDump:
        if self._process is None:
            return self._context.dump_stacks(dict)
        return StackDump(*self._process.abort_and_dump_stack())
