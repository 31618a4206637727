"""Implements `rljob run`, which does on one machine what the operator does in a cluster."""

import contextlib
import os
import shlex
import time
from functools import partial
from pathlib import Path

from rljob.driver import preflight
from rljob.driver.attempt import stored_outcome
from rljob.driver.in_process import configured_as_worker, require_supported
from rljob.jobs.base import Plan
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import headline, kind_of
from rljob.storage.folder import RunFolder
from rljob.usercode.main_thread import MainThread
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import Launch
from rljob_api.manifest import RLJob
from rljob_api.outcome import AttemptResult, Outcome
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, RLJobStatus, now
from rljob_cli import folder_lock, terminal
from rljob_cli.attempts import LocalAttemptRunner
from rljob_cli.display import ProgressDisplay
from rljob_cli.interrupts import InterruptCounter


def run(job: RLJob, base: Path, output: Path | None, in_process: bool = False) -> RLJobStatus:
    """Checks and runs a job in the run folder `output`, with relative paths starting from `base`.

    Returns the status of a run that has succeeded or was suspended. Raises a `Failure` if the run was refused or has
    failed, and `KeyboardInterrupt` if a signal stopped it.
    """
    path = (output or default_run_folder(job.metadata.name)).absolute()
    folder = RunFolder(path, str(path))
    launch = Launch(name=job.metadata.name, spec=job.spec.as_written(), folder=str(path), uri=str(path), base=str(base))
    with contextlib.ExitStack() as stack:
        if in_process:
            require_supported(job.spec)
            stack.enter_context(configured_as_worker(job.spec, base))
        # In-process there is no progress bar, which would draw over a debugger's prompt.
        display = stack.enter_context(ProgressDisplay(job.spec.last_step, path, not in_process, job.spec.benchmarks))
        try:
            plan = check_job(job, base, folder, in_process)
        except Failure as failure:
            if output:
                folder.write_refusal_status(failure)
            raise
        outcome = stored_outcome(folder, job.spec)
        if outcome is None:
            folder.require_checkpoint_of_results()
        # A finished run that was downloaded has no attempts. It is left untouched, even by the lock, so that
        # `rljob download` can still update it.
        if outcome is None or folder.attempts():
            stack.enter_context(folder_lock.hold(path))
            outcome = stored_outcome(folder, job.spec)
        if outcome is None:
            _prepare_folder(plan, folder)
        terminal.echo(f"{headline(plan)}\nRun folder: {folder.uri}")
        interrupts = stack.enter_context(InterruptCounter())
        if outcome is None:
            outcome = LocalAttemptRunner(launch, plan.resolved, folder, display, interrupts).run(job.spec, in_process)
            _store_outcome_if_missing(folder, outcome)
    _report_outcome(outcome, job.spec, folder)
    if interrupts.count and outcome.phase == Phase.SUSPENDED:
        raise KeyboardInterrupt
    return (folder.status() or RLJobStatus()).updated(phase=outcome.phase)


def default_run_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")


def check_job(job: RLJob, base: Path, folder: RunFolder | None, in_process: bool = False) -> Plan:
    """Runs the preflight, and checks that this machine and `folder` can hold the run. Returns the job's plan."""
    spec = job.spec
    if folder:
        folder.require_resumable(spec.steps)
    if spec.gpus:
        _require_gpus(spec)
    if ignored_fields := _cluster_only_fields(spec):
        terminal.notice(f"A local run does not use {', '.join(ignored_fields)}.")
    if in_process and "backoffLimit" in spec.as_written():
        terminal.notice("A run in this process makes one attempt, whatever spec.backoffLimit is.")
    workspace = Workspace(base, local=True, in_process=in_process)
    run_preflight = partial(preflight.check, spec, workspace, terminal.notice, folder)
    if in_process:
        with MainThread() as main_thread:
            plan = main_thread.serve_during(run_preflight)
    else:
        plan = run_preflight()
    if folder:
        folder.check_writable()
    kind_of(plan.spec).check_this_machine(plan)
    return plan


def _require_gpus(spec: RLJobSpec) -> None:
    import torch

    available = torch.cuda.device_count()
    if spec.gpus > available:
        hosted = [model.hosting_field for model in spec.frozen_models if model.hosting and model.hosting.gpus]
        askers = " and ".join(["spec.trainer", "spec.inference", *hosted])
        raise Refusal(
            Reason.NOT_ENOUGH_GPUS,
            f"{askers} ask for {spec.gpus} GPUs in all, and torch sees {available} here. "
            "Lower their gpus with --set, or use rljob submit.",
        )


def _prepare_folder(plan: Plan, folder: RunFolder) -> None:
    preflight.prepare(folder, plan, terminal.notice)
    # This subfolder marks the folder as a run's, so the logs that are written next are not taken for a user's files.
    Path(folder.uri, "attempts").mkdir(exist_ok=True)


def _cluster_only_fields(spec: RLJobSpec) -> list[str]:
    """Returns the fields that the manifest sets and a local run ignores."""
    written = spec.as_written()
    names = ("storage", "modelCache", "pod", "driver", "suspend", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
    fields = [f"spec.{name}" for name in names if name in written]
    role_fields = kind_of(spec).unused_locally
    for role in ("trainer", "inference", "rollout"):
        fields += [f"spec.{role}.{name}" for name in role_fields if name in written.get(role, {})]
    for model in spec.frozen_models:
        if model.hosting:
            fields += [f"{model.hosting_field}.{name}" for name in role_fields if name in model.hosting.as_written()]
    return fields


def _store_outcome_if_missing(folder: RunFolder, outcome: Outcome) -> None:
    """Writes the outcome to the run's status if the driver has not, as when it was killed."""
    folder.attempt = folder.last_attempt()
    status = folder.status() or RLJobStatus()
    if (
        outcome.result != AttemptResult.DONE
        and folder.record()
        and (status.phase, status.reason) != (outcome.phase, outcome.reason)
    ):
        with contextlib.suppress(OSError, Failure):
            folder.write_status(status.in_phase(outcome.phase, outcome.reason, outcome.message, now()))


def _report_outcome(outcome: Outcome, spec: RLJobSpec, folder: RunFolder) -> None:
    """Raises the error of a run that was refused or has failed, and otherwise prints the closing message."""
    if outcome.result == AttemptResult.REFUSED:
        raise Refusal(Reason(outcome.reason), outcome.message)
    if outcome.phase == Phase.FAILED:
        raise Failure(Reason(outcome.reason), f"{outcome.message}\nThe logs are in {os.path.join(folder.uri, 'logs')}")
    if outcome.phase == Phase.SUSPENDED:
        terminal.echo(f"{outcome.message} To resume, run it again with --output {shlex.quote(folder.uri)}")
        return
    for line in kind_of(spec).summarise(spec, outcome, folder.uri):
        terminal.echo(line.text, line.style)
