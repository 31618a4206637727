"""Runs one attempt at a job, from claiming the run folder to reporting the outcome."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

from rljob.actors import stacks
from rljob.actors.base import Runtime
from rljob.jobs.base import AttemptContext, JobInputs, RunningJob, StackDump
from rljob.jobs.inputs import fork, resume_checks
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import kind_of
from rljob.runs.degraded import DegradedCondition
from rljob.runs.phases import PhaseTimer
from rljob.runs.stop_requests import StopRequests
from rljob.sandboxes import broker
from rljob.storage.folder import RunFolder
from rljob.storage.retry import RetryPolicy
from rljob.telemetry.prometheus import PrometheusMetrics
from rljob_api import redaction
from rljob_api.base import parse_duration
from rljob_api.errors import Failure
from rljob_api.launch import Launch
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Progress, Resolved

log = logging.getLogger(__name__)
T = TypeVar("T")
FINAL_WRITE_SECONDS = 15
STACK_DUMP_SECONDS = 45
TRACKER_FLUSH_SECONDS = 30
# After a crash the next attempt brings the trackers up to date, and this attempt's pod may have only seconds left.
TRACKER_FLUSH_SECONDS_AFTER_CRASH = 5


class AttemptHost(Protocol):
    """What an attempt runs in: a process of its own with Ray, or a thread of its caller's process."""

    in_process: bool
    number: int
    """The attempt's number."""
    expected: Resolved
    """What the preflight resolved."""
    requests: StopRequests
    saves_early: bool
    """See `CheckpointManager.saves_early`."""

    def publish(self, **changes: Any) -> None:
        """Updates fields of the report that the operator or the command line follows."""

    def prepare(self, folder: RunFolder, metrics: PrometheusMetrics) -> None:
        """Does any set-up, such as of logging, after the attempt has claimed its folder and before it reads inputs."""

    def start_runtime(self, spec: RLJobSpec, phases: PhaseTimer) -> Runtime: ...

    def exit(self, outcome: Outcome) -> NoReturn:
        """Reports the outcome and ends the attempt. Any thread may call it."""


class Attempt:
    """One attempt at a job of any kind. However it ends, it ends in `AttemptHost.exit`."""

    def __init__(self, launch: Launch, spec: RLJobSpec, scratch: Path, host: AttemptHost) -> None:
        redaction.register_secrets(launch.spec)
        self._launch = launch
        self._spec = spec
        self._scratch = scratch
        self._host = host
        self._thread = threading.current_thread()
        self._job: RunningJob | None = None
        self._broker: broker.SandboxBroker | None = None
        self._terminated = False
        self._degraded = DegradedCondition(host.publish)
        retry_policy = RetryPolicy(parse_duration(spec.timeouts.step), self._on_storage_error)
        self._folder = RunFolder(launch.folder, launch.uri, retry_policy)
        self._phases = PhaseTimer(spec, lambda name: host.publish(activity=name), self._on_stall)

    def run(self) -> NoReturn:
        try:
            self._end(self._run_job())
        except Exception as error:
            self.fail(error)
        finally:  # Reached only in an in-process run, because a separate driver process has exited by now.
            if self._broker:
                self._broker.close()

    def fail(self, error: Exception) -> NoReturn:
        self._end(Outcome.from_error(error))

    def terminate(self) -> None:
        """Handles SIGTERM by asking the job to save its last finished step, within the pod's grace period.

        The attempt ends at once instead if it has not finished a step, or on a second SIGTERM.
        """
        if self._terminated or not (self._job and self._job.recorder.running):
            self.fail(Failure(Reason.TERMINATED, "The driver was told to end.", final=False))
        self._terminated = True
        self._host.requests.evicted = True
        threading.Thread(target=self._end_if_superseded, name="fence", daemon=True).start()

    def _run_job(self) -> Outcome:
        if outcome := stored_outcome(self._folder, self._spec):
            return outcome
        self._folder.claim(self._host.number, self._launch.uid)
        metrics = PrometheusMetrics()
        self._host.prepare(self._folder, metrics)
        self._phases.enter_startup(Reason.READING_INPUTS)
        self._job = self._start_job(metrics)
        recorder = self._job.recorder
        recorder.checkpoints.saves_early = self._host.saves_early
        result = self._job.run()
        if result.finished:
            # Unlike other final statuses, this one must reach the storage, so it is written without a time limit.
            recorder.write_final_status(Phase.SUCCEEDED, Reason.COMPLETED, result.message)
            return Outcome(result=AttemptResult.DONE, reason=Reason.COMPLETED, message=result.message)
        saved = recorder.progress.checkpoint
        message = f"Saved after step {saved.latest.step}." if saved else f"Stopped after step {recorder.step}."
        if self._host.requests.evicted and not self._host.requests.stop:
            message = f"The driver was told to end. {message}"
            return Outcome(result=AttemptResult.CRASHED, reason=Reason.TERMINATED, message=message)
        return Outcome(result=AttemptResult.STOPPED, reason=Reason.STOPPED, message=message)

    def _start_job(self, metrics: PrometheusMetrics) -> RunningJob:
        """Reads the job's inputs and opens the run. Raises a `Refusal` if they have changed since the preflight."""
        expected = self._host.expected
        upload_timeout = parse_duration(self._spec.timeouts.startup)
        workspace = Workspace.from_launch(self._launch, self._folder, self._scratch / "files", upload_timeout)
        workspace = replace(workspace, in_process=self._host.in_process)
        origin = fork.find_origin(self._spec, workspace, self._folder)
        workspace = workspace.with_run_folders(self._folder, origin)
        kind = kind_of(self._spec, origin)
        spec = kind.complete(self._spec, origin, self._scratch / "inherited")
        bundle = replace(workspace.bundle(spec), pins=tuple(expected.requirements))
        plan = kind.plan(spec, JobInputs(workspace, bundle, origin, self._scratch / "probes", log.warning), expected)
        resume_checks.require_same_inputs(expected, plan.resolved, spec, kind.data_noun)
        context = AttemptContext(
            launch=self._launch,
            folder=self._folder,
            workspace=workspace,
            scratch=self._scratch,
            phases=self._phases,
            degraded=self._degraded,
            requests=self._host.requests,
            metrics=metrics,
            publish=self._host.publish,
            start_runtime=partial(self._host.start_runtime, phases=self._phases),
            start_sandboxes=partial(self._start_sandboxes, workspace),
            dump_stacks=self._dump_stacks,
        )
        return kind.start(plan, context)

    def _start_sandboxes(self, workspace: Workspace, spec: RLJobSpec) -> broker.SandboxBroker | None:
        self._broker = broker.start(
            spec,
            workspace.base if workspace.local else None,
            Path(self._launch.folder),
            progressed=self._phases.mark_progress,
            on_delay=partial(self._degraded.set_failure, "sandboxes"),
        )
        return self._broker

    def _end_if_superseded(self) -> None:
        """Ends this attempt at once if a later one has claimed the run folder, as when this driver was frozen.

        It could then save nothing, and its Ray cluster may never answer.
        """
        try:
            self._folder.with_retries(self._folder.require_current)
        except Failure as failure:
            self.fail(failure)

    def _on_stall(self, failure: Failure) -> NoReturn:
        """Logs and stores where each process is stuck, and fails the attempt."""
        dump = self._job.dump_stacks() if self._job else self._dump_stacks(dict)
        log.warning("Stack traces of the job's processes:\n%s", dump.text)
        if self._folder.attempt:
            _with_timeout(FINAL_WRITE_SECONDS, partial(self._folder.write_stall, redaction.redact(dump.text)))
        self.fail(Failure(failure.reason, f"{failure.message} {dump.summary}", final=False))

    def _on_storage_error(self, error: Failure | None) -> None:
        self._phases.mark_progress()  # Waiting for storage has a timeout of its own, which names the cause.
        self._degraded.set_failure("storage", error)

    def _end(self, outcome: Outcome) -> NoReturn:
        """Stores the final status, flushes the trackers, and exits."""
        self._phases.close()
        if self._job:
            recorder = self._job.recorder
            outcome = outcome.updated(progress=recorder.progress)
            if outcome.result != AttemptResult.DONE:
                # The job may have been deleted, and its folder is then the only record of how it ended.
                phase = Phase.SUSPENDED if outcome.reason == Reason.TERMINATED else outcome.phase
                _with_timeout(
                    FINAL_WRITE_SECONDS,
                    partial(recorder.write_final_status, phase, Reason(outcome.reason), outcome.message),
                )
            crashed = outcome.result == AttemptResult.CRASHED
            recorder.trackers.close(
                outcome.phase, TRACKER_FLUSH_SECONDS_AFTER_CRASH if crashed else TRACKER_FLUSH_SECONDS
            )
        self._host.exit(outcome)

    def _dump_stacks(self, dump_actors: Callable[[], dict[str, str]]) -> StackDump:
        dumps = {"The driver": stacks.dump_threads([self._thread])}
        dumps |= _with_timeout(STACK_DUMP_SECONDS, dump_actors) or {}
        if self._host.in_process:
            dumps["The thread of your code"] = stacks.dump_threads([threading.main_thread()])
        text = "".join(f"{name} {stacks.describe(dump)}.\n{dump}\n" for name, dump in dumps.items())
        return StackDump(stacks.summarize(dumps), text)


def stored_outcome(folder: RunFolder, spec: RLJobSpec) -> Outcome | None:
    """Returns the outcome of the run in `folder` if that has succeeded and done all that `spec` asks, or else None.

    A driver stores its result before it exits, because its pod may be gone before the operator has seen it end.
    """
    status = folder.status()
    if status is None or status.phase != Phase.SUCCEEDED or not kind_of(spec).is_finished(spec, folder, status):
        return None
    progress = Progress.model_validate(status.to_json())
    return Outcome(result=AttemptResult.DONE, reason=Reason.COMPLETED, message=status.message or "", progress=progress)


def _with_timeout(timeout: float, action: Callable[[], T]) -> T | None:
    """Returns the result of `action`, or None if it fails or hangs, as Ray or the storage may when an attempt ends."""
    results: list[T] = []

    def run() -> None:
        try:
            results.append(action())
        except (OSError, Failure) as error:
            log.warning("The run's folder could not be updated: %s", error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout)
    return results[0] if results else None
