"""`rljob run`: does on one machine what the operator does in a cluster."""

import contextlib
import os
import shlex
import time
from functools import partial
from pathlib import Path

from rljob.driver import preflight
from rljob.driver.attempt import finished_before
from rljob.driver.in_process import borrowed_process, require_possible
from rljob.jobs.base import Plan
from rljob.jobs.inputs.workspace import Workspace
from rljob.jobs.registry import headline, kind_of
from rljob.storage.folder import RunFolder
from rljob.usercode.main_thread import MainThread
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import Launch, Outcome, Result
from rljob_api.manifest import RLJob
from rljob_api.reasons import Reason
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, RLJobStatus, now
from rljob_cli import folder_lock, terminal
from rljob_cli.attempts import Attempts
from rljob_cli.display import Display
from rljob_cli.interrupts import Interrupts


def run(job: RLJob, base: Path, output: Path | None, in_process: bool = False) -> RLJobStatus:
    """Returns the status of a run that has succeeded or was suspended. After a signal it raises KeyboardInterrupt."""
    path = (output or new_folder(job.metadata.name)).absolute()
    folder = RunFolder(path, str(path))
    launch = Launch(name=job.metadata.name, spec=job.spec.as_written(), folder=str(path), uri=str(path), base=str(base))
    with contextlib.ExitStack() as stack:
        if in_process:
            require_possible(job.spec)
            stack.enter_context(borrowed_process(job.spec, base))
        # A bar would draw over a debugger's prompt.
        display = stack.enter_context(Display(job.spec.last_step, path, not in_process, job.spec.benchmarks))
        try:
            plan = checked(job, base, folder, in_process)
        except Failure as failure:
            if output:
                folder.note_refusal(failure)
            raise
        outcome = finished_before(folder, job.spec)
        if outcome is None:
            folder.require_checkpoint_of_results()
        # A download stays one, which `rljob download` can bring up to date, until a run goes on in it.
        if outcome is None or folder.attempts():
            stack.enter_context(folder_lock.alone_in(path))
            outcome = finished_before(folder, job.spec)
        if outcome is None:
            _prepare(plan, folder)
        terminal.say(f"{headline(plan)}\nRun folder: {folder.uri}")
        interrupts = stack.enter_context(Interrupts())
        if outcome is None:
            outcome = Attempts(launch, plan.resolved, folder, display, interrupts).run(job.spec, in_process)
            _record_end(folder, outcome)
    _conclude(outcome, job.spec, folder)
    if interrupts.count and outcome.phase == Phase.SUSPENDED:
        raise KeyboardInterrupt
    return (folder.status() or RLJobStatus()).but(phase=outcome.phase)


def new_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")


def checked(job: RLJob, base: Path, folder: RunFolder | None, in_process: bool = False) -> Plan:
    spec = job.spec
    if folder:
        folder.require_resumable(spec.steps)
    if spec.gpus:
        _require_gpus(spec.gpus)
    if idle := _only_for_clusters(spec):
        terminal.notice(f"A local run does not use {', '.join(idle)}.")
    if in_process and "backoffLimit" in spec.as_written():
        terminal.notice("A run in this process makes one attempt, whatever spec.backoffLimit is.")
    check = partial(preflight.check, spec, Workspace(base, local=True, in_process=in_process), terminal.notice, folder)
    if in_process:
        with MainThread() as main_thread:
            plan = main_thread.serve_during(check)
    else:
        plan = check()
    if folder:
        folder.check_writable()
    kind_of(plan.spec).check_this_machine(plan)
    return plan


def _require_gpus(wanted: int) -> None:
    import torch

    if wanted > (present := torch.cuda.device_count()):
        raise Refusal(
            Reason.NOT_ENOUGH_GPUS,
            f"spec.trainer and spec.inference ask for {wanted} GPUs in all, and torch sees {present} here. "
            "Lower their gpus with --set, or use rljob submit.",
        )


def _prepare(plan: Plan, folder: RunFolder) -> None:
    preflight.prepare(folder, plan, terminal.notice)
    Path(folder.uri, "attempts").mkdir(exist_ok=True)  # It shows that the logs which follow are a run's.


def _only_for_clusters(spec: RLJobSpec) -> list[str]:
    written = spec.as_written()
    names = ("storage", "pod", "driver", "suspend", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
    fields = [f"spec.{name}" for name in names if name in written]
    roles = ("trainer", "inference", "rollout")
    idle = kind_of(spec).unused_locally
    return fields + [f"spec.{role}.{name}" for role in roles for name in idle if name in written.get(role, {})]


def _record_end(folder: RunFolder, outcome: Outcome) -> None:
    """A driver that was killed could not say so itself."""
    folder.attempt = folder.last_attempt()
    status = folder.status() or RLJobStatus()
    if (
        outcome.result != Result.DONE
        and folder.record()
        and (status.phase, status.reason) != (outcome.phase, outcome.reason)
    ):
        with contextlib.suppress(OSError, Failure):
            folder.write_status(status.in_phase(outcome.phase, outcome.reason, outcome.message, now()))


def _conclude(outcome: Outcome, spec: RLJobSpec, folder: RunFolder) -> None:
    if outcome.result == Result.REFUSED:
        raise Refusal(Reason(outcome.reason), outcome.message)
    if outcome.phase == Phase.FAILED:
        raise Failure(Reason(outcome.reason), f"{outcome.message}\nThe logs are in {os.path.join(folder.uri, 'logs')}")
    if outcome.phase == Phase.SUSPENDED:
        terminal.say(f"{outcome.message} To go on, run it again with --output {shlex.quote(folder.uri)}")
        return
    for line in kind_of(spec).summarise(spec, outcome, folder.uri):
        terminal.say(line.text, line.style)
