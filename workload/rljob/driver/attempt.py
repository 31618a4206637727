"""One attempt at a job, from claiming its folder to its last word."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from rljob.actors import stacks
from rljob.actors.base import Runtime
from rljob.actors.supervisor import ActorSupervisor
from rljob.jobs.inputs.workspace import Workspace
from rljob.runs.degraded import DegradedCondition
from rljob.runs.phases import PhaseTimer
from rljob.runs.stop_requests import StopRequests
from rljob.storage.checkpoints import Checkpoint
from rljob.storage.folder import EXPORT, RunFolder
from rljob.storage.retry import RetryPolicy
from rljob.telemetry.prometheus import PrometheusMetrics
from rljob_api import redaction
from rljob_api.base import seconds
from rljob_api.errors import Failure
from rljob_api.launch import Launch, Outcome, Result
from rljob_api.reasons import Reason
from rljob_api.spec import GymSpec, LanguageSpec, RLJobSpec
from rljob_api.status import Phase, Progress, Resolved

if TYPE_CHECKING:
    from rljob.driver.loop import Job
    from rljob.jobs.gym.plan import GymPlan
    from rljob.jobs.language.plan import LanguagePlan
    from rljob.runs.recorder import RunRecorder
    from rljob.sandboxes.broker import SandboxBroker

log = logging.getLogger(__name__)
T = TypeVar("T")
LAST_WORDS_SECONDS, TRACKERS_SECONDS = 15, 30
TERMINATED = Reason.TERMINATED


class AttemptHost(Protocol):
    """What an attempt runs in: a process of its own with Ray, or a thread of its caller's process."""

    in_process: bool
    number: int
    expected: Resolved
    """What the preflight resolved."""
    requests: StopRequests
    saves_early: bool

    def publish(self, **changes: Any) -> None:
        """Changes fields of the report that the operator or the command line follows."""

    def prepare(self, folder: RunFolder, meters: PrometheusMetrics) -> None:
        """Called once the attempt has claimed its folder, and before it reads any input."""

    def start_runtime(self, spec: RLJobSpec, phases: PhaseTimer) -> Runtime: ...

    def leave(self, outcome: Outcome) -> NoReturn:
        """Hands over the outcome. Any thread may call it."""


class Attempt:
    def __init__(self, launch: Launch, spec: RLJobSpec, scratch: Path, host: AttemptHost) -> None:
        redaction.remember(launch.spec)
        self._launch = launch
        self._spec = spec
        self._scratch = scratch
        self._host = host
        self._thread = threading.current_thread()
        self._journal: RunRecorder | None = None
        self._broker: SandboxBroker | None = None
        self._terminated = False
        self._losses = ""
        """What a program that has succeeded leaves unsaved."""
        self._inquest: Callable[[], tuple[str, str]] = partial(self._where_all_stand, dict)
        self._troubles = DegradedCondition(host.publish)
        self._folder = RunFolder(
            launch.folder, launch.uri, RetryPolicy(seconds(spec.timeouts.step), self._storage_fails)
        )
        self._phases = PhaseTimer(spec, lambda name: host.publish(activity=name), self._stalled)

    def run(self) -> NoReturn:
        try:
            self._end(self._train())
        except Exception as error:
            self.fail(error)
        finally:  # A process of its own has ended before this.
            if self._broker:
                self._broker.close()

    def fail(self, error: Exception) -> NoReturn:
        self._end(Outcome.of_error(error))

    def terminate(self) -> None:
        """Handles SIGTERM. If steps have finished, the loop gets the grace period to save the last one."""
        if self._terminated or not (self._journal and self._journal.running):
            self.fail(Failure(TERMINATED, "The driver was told to end.", final=False))
        self._terminated = self._host.requests.evicted = True
        threading.Thread(target=self._end_if_superseded, name="fence", daemon=True).start()

    def _end_if_superseded(self) -> None:
        """A driver that wakes after it was replaced could save nothing, and its Ray may never answer."""
        try:
            self._folder.patiently(self._folder.require_current)
        except Failure as failure:
            self.fail(failure)

    def _stalled(self, failure: Failure) -> NoReturn:
        summary, text = self._inquest()
        log.warning("Where each process stood:\n%s", text)
        if self._folder.attempt:
            _within(LAST_WORDS_SECONDS, partial(self._folder.write_stall, redaction.hide(text)))
        self.fail(Failure(failure.reason, f"{failure.message} {summary}", final=False))

    def _storage_fails(self, trouble: Failure | None) -> None:
        self._phases.progressed()  # The wait has a deadline of its own, which names the cause.
        self._troubles.note("storage", trouble)

    def _train(self) -> Outcome:
        if earlier := finished_before(self._folder, self._spec):
            return earlier
        self._folder.claim(self._host.number, self._launch.uid)
        meters = PrometheusMetrics()
        self._host.prepare(self._folder, meters)
        self._phases.start(Reason.READING_INPUTS)
        expected = self._host.expected
        patience = seconds(self._spec.timeouts.startup)
        workspace = Workspace.of(self._launch, self._folder, self._scratch / "files", patience)
        workspace = replace(workspace, in_process=self._host.in_process)
        journal, done = (self._run_program if self._spec.entrypoint else self._run_loop)(workspace, expected, meters)
        if done:
            journal.end(
                Phase.SUCCEEDED, Reason.COMPLETED, self._losses
            )  # Unlike other ends, this must reach the storage.
            return Outcome(result=Result.DONE, reason=Reason.COMPLETED, message=self._losses)
        saved = journal.progress.checkpoint
        message = f"Saved after step {saved.latest.step}." if saved else f"Stopped after step {journal.step}."
        if self._host.requests.evicted and not self._host.requests.stop:
            return Outcome(result=Result.CRASHED, reason=TERMINATED, message=f"The driver was told to end. {message}")
        return Outcome(result=Result.STOPPED, reason=Reason.STOPPED, message=message)

    def _run_loop(
        self, workspace: Workspace, expected: Resolved, meters: PrometheusMetrics
    ) -> tuple["RunRecorder", bool]:
        # These take seconds to import. By now the sync answers.
        from rljob.driver import loop
        from rljob.jobs.inputs import fork, resume_checks
        from rljob.runs.training_recorder import TrainingRecorder

        origin = fork.origin_of(self._spec, workspace, self._folder)
        spec = fork.complete(self._spec, origin, self._scratch / "inherited")
        plan, make_job = self._read(spec, workspace, expected, origin)
        resume_checks.require_same_inputs(expected, plan.resolved, spec)
        record = plan.record(self._launch.name)
        meters.expect([each.name for each in spec.environments if each.weight])
        journal = TrainingRecorder(spec, record, self._folder, self._host.publish, self._phases.progressed, meters.add)
        journal.saves_early = self._host.saves_early
        self._journal = journal
        supervisor = ActorSupervisor(self._host.start_runtime(spec, self._phases), self._phases.progressed)
        self._inquest = partial(self._where_all_stand, supervisor.stacks)
        job = make_job(self._phases, supervisor, self._troubles, self._folder)
        return journal, loop.train(job, journal, self._phases, self._host.requests)

    def _run_program(
        self, workspace: Workspace, expected: Resolved, meters: PrometheusMetrics
    ) -> tuple["RunRecorder", bool]:
        from rljob.jobs.entrypoint.plan import EntrypointPlan
        from rljob.jobs.entrypoint.process import EntrypointProcess
        from rljob.jobs.entrypoint.recorder import EntrypointRecorder
        from rljob.jobs.inputs import resume_checks

        spec = self._spec
        assert spec.entrypoint
        plan = EntrypointPlan(spec, spec.entrypoint, replace(workspace.bundle(spec), pins=tuple(expected.requirements)))
        resume_checks.require_same_inputs(expected, plan.resolved, spec)
        record = plan.record(self._launch.name)
        diary = EntrypointRecorder(
            spec, record, self._folder, self._host.publish, self._phases.progressed, meters.add_reported
        )
        diary.saves_early = self._host.saves_early
        self._journal = diary
        program = EntrypointProcess(plan, workspace, self._phases, self._lend(spec, workspace))
        self._host.start_runtime(spec, self._phases)
        self._inquest = program.inquest
        done = program.run(diary, self._launch.folder, self._scratch, self._host.requests.must_end)
        if done:
            self._losses = program.wind_up(diary, self._folder)
        if warning := self._losses if done else diary.unsaved():
            log.warning("%s", warning)
        return diary, done

    def _lend(self, spec: RLJobSpec, workspace: Workspace) -> "SandboxBroker | None":
        from rljob.sandboxes import broker

        callbacks = {"progressed": self._phases.progressed, "on_trouble": partial(self._troubles.note, "sandboxes")}
        base = workspace.base if workspace.local else None
        self._broker = broker.start(spec, base, Path(self._launch.folder), **callbacks)
        return self._broker

    def _read(
        self, spec: LanguageSpec | GymSpec, workspace: Workspace, expected: Resolved, origin: Checkpoint | None
    ) -> tuple["LanguagePlan | GymPlan", Callable[..., "Job"]]:
        bundle = replace(workspace.bundle(spec), pins=tuple(expected.requirements))
        if bundle.credentials:
            log.info(
                "Checkpoints leave out the credential files %s. A fork that reads them needs spec.code.",
                ", ".join(bundle.credentials),
            )
        if isinstance(spec, GymSpec):
            from rljob.jobs.gym import job, plan

            own = plan.read(spec, workspace, log.warning, bundle, expected, origin, self._scratch / "probes")
            return own, partial(job.GymJob, own)
        from rljob.jobs.language.job import LanguageJob, RolloutJob
        from rljob.jobs.language.plan import read

        found, lending = read(spec, workspace, log.warning, bundle, expected, origin), self._lend(spec, workspace)
        return found, partial(RolloutJob if spec.mode == "rollout" else LanguageJob, found, lending)

    def _end(self, outcome: Outcome) -> NoReturn:
        self._phases.close()
        if journal := self._journal:
            outcome = outcome.but(progress=journal.progress)
            if outcome.result != Result.DONE:
                # The job may have been deleted, and its folder is then all that tells how it stands.
                phase = Phase.SUSPENDED if outcome.reason == TERMINATED else outcome.phase
                _within(LAST_WORDS_SECONDS, partial(journal.end, phase, outcome.reason, outcome.message))
            # After a crash another attempt catches the trackers up, and this one's pod may have only seconds left.
            journal.trackers.close(outcome.phase, 5 if outcome.result == Result.CRASHED else TRACKERS_SECONDS)
        self._host.leave(outcome)

    def _where_all_stand(self, of_actors: Callable[[], dict[str, str]]) -> tuple[str, str]:
        """The stacks of the driver and its actors, in a few words and in full."""
        dumps = {"The driver": stacks.of_threads([self._thread])} | (_within(45, of_actors) or {})
        if self._host.in_process:
            dumps["The thread of your code"] = stacks.of_threads([threading.main_thread()])
        return stacks.summary(dumps), "".join(f"{name} {stacks.gist(dump)}.\n{dump}\n" for name, dump in dumps.items())


def finished_before(folder: RunFolder, spec: RLJobSpec) -> Outcome | None:
    """The result is in storage before the driver ends, since its pod may be gone before anyone has looked."""
    if not (status := folder.status()) or status.phase != Phase.SUCCEEDED:
        return None
    if spec.entrypoint:  # It may have ended by itself, short of its steps.
        done = (record := folder.record()) is not None and record.spec["steps"] == spec.steps
    else:
        done = status.step == spec.steps and (EXPORT in folder.names() or spec.mode != "train")
    progress = Progress.model_validate(status.to_json())
    outcome = Outcome(result=Result.DONE, reason=Reason.COMPLETED, message=status.message or "", progress=progress)
    return outcome if done else None


def _within(limit: float, action: Callable[[], T]) -> T | None:
    """For an attempt that is ending. Ray or the storage may be the very thing that hangs."""

    def run() -> None:
        try:
            found.append(action())
        except (OSError, Failure) as error:
            log.warning("The run's folder is left as it is: %s", error)

    found: list[T] = []
    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(limit)
    return found[0] if found else None
