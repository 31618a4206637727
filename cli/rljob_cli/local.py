"""`rljob run`: does on one machine what the operator does in a cluster."""

import contextlib
import os
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rljob import machine
from rljob.driver.attempt import finished_before
from rljob.driver.control.plan import ControlPlan
from rljob.driver.program.plan import ProgramPlan
from rljob.driver.workspace import Workspace
from rljob.storage.checkpoints import CheckpointStore
from rljob.storage.folder import RunFolder
from rljob_api import retries
from rljob_api.errors import Failure, Refusal
from rljob_api.launch import Launch, Outcome, Result
from rljob_api.manifest import RLJob
from rljob_api.spec import RLJobSpec
from rljob_api.status import Phase, Resolved, RLJobStatus, now
from rljob_cli import folder_lock, headlines, terminal
from rljob_cli.display import Display
from rljob_cli.supervisor import DriverProcess

if TYPE_CHECKING:
    from rljob.driver.preflight import AnyPlan


def run(job: RLJob, file: Path, output: Path | None) -> None:
    path = (output or new_folder(job.metadata.name)).absolute()
    folder, base = RunFolder(path, str(path)), file.absolute().parent
    with Display(job.spec.last_step, path) as display:
        try:
            plan = checked(job, base, folder)
        except Failure as failure:
            if output:
                folder.note_refusal(failure)
            raise
        with folder_lock.alone_in(path):
            resolved = _prepare(plan, folder)
            launch = Launch(
                name=job.metadata.name, spec=job.spec.as_written(), folder=str(path), uri=str(path), base=str(base)
            )
            outcome = finished_before(folder, job.spec) or _attempts(launch, job.spec, resolved, folder, display)
    _conclude(outcome, job.spec, folder)


def new_folder(name: str) -> Path:
    return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")


def checked(job: RLJob, base: Path, folder: RunFolder | None) -> "AnyPlan":
    from rljob.driver import preflight

    spec = job.spec
    if spec.gpus:
        _require_gpus(spec.gpus)
    if idle := _only_for_clusters(spec):
        terminal.notice(f"A local run does not use {', '.join(idle)}.")
    plan, _ = preflight.check(spec, Workspace(base, local=True), terminal.notice, folder)
    if folder:
        folder.check_writable()
    if not isinstance(plan, ControlPlan | ProgramPlan):
        from rljob.driver import fit

        fit.require_on_this_machine(plan.job, machine.memory_bytes(), plan.model.download_room())
    return plan


def _require_gpus(wanted: int) -> None:
    import torch

    if wanted > (present := torch.cuda.device_count()):
        raise Refusal(
            "NotEnoughGpus",
            f"spec.trainer and spec.inference ask for {wanted} GPUs in all, and torch sees {present} here. "
            "Lower their gpus with --set, or use rljob submit.",
        )


def _prepare(plan: "AnyPlan", folder: RunFolder) -> Resolved:
    from rljob.driver import preflight

    preflight.prepare(folder, plan, terminal.notice)
    terminal.say(f"{headlines.of(plan)}\nRun folder: {folder.uri}")
    return plan.resolved


def _only_for_clusters(spec: RLJobSpec) -> list[str]:
    written = spec.as_written()
    names = ("storage", "pod", "driver", "suspend", "activeDeadlineSeconds", "ttlSecondsAfterFinished")
    fields = [f"spec.{name}" for name in names if name in written]
    roles = ("trainer", "inference", "rollout")
    idle = ["pod"] if spec.entrypoint else ["resources", "pod"]  # A program's Ray has as many CPUs as they say.
    return fields + [f"spec.{role}.{name}" for role in roles for name in idle if name in written.get(role, {})]


def note_interrupts() -> list[int]:
    """From now on the signals that would end this process are added to the list instead."""
    interrupts: list[int] = []

    def interrupted(number: int, _: object) -> None:
        if number == signal.SIGHUP:  # The terminal is gone, and a shell may say so twice.
            for descriptor in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        interrupts.append(number)

    signal.signal(signal.SIGINT, interrupted)
    signal.signal(signal.SIGTERM, interrupted)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        signal.signal(signal.SIGHUP, interrupted)
    return interrupts


def _attempts(launch: Launch, spec: RLJobSpec, resolved: Resolved, folder: RunFolder, display: Display) -> Outcome:
    interrupts, failures = note_interrupts(), 0
    while True:
        from_step = _saved_step(folder)
        with DriverProcess(launch, resolved, folder.last_attempt() + 1) as driver:
            outcome = _follow(driver, display, interrupts, Path(launch.folder))
        failures = retries.failures_after(failures, from_step, _saved_step(folder), free=False)
        if outcome.result != Result.CRASHED or failures > spec.backoff_limit or interrupts:
            break
        _back_off(outcome, failures, interrupts)
        if interrupts:
            break
    _record_end(folder, outcome)
    return outcome


def _back_off(outcome: Outcome, failures: int, interrupts: list[int]) -> None:
    """Unlike a cluster, this machine has nothing to recover from, so the first try follows at once."""
    delay = retries.delay(failures - 1) if failures > 1 else 0
    terminal.notice(f"{outcome.reason}: {outcome.message} Starting again{f' in {delay}s' if delay else ''}.")
    deadline = time.monotonic() + delay
    while time.monotonic() < deadline and not interrupts:
        time.sleep(0.1)


def _saved_step(folder: RunFolder) -> int:
    saved = CheckpointStore(folder).summary()
    return saved.latest.step if saved else 0


def _follow(driver: DriverProcess, display: Display, interrupts: list[int], path: Path) -> Outcome:
    running = False
    while (outcome := driver.outcome()) is None:
        if folder_lock.take_request_to_stop(path) and not interrupts:
            interrupts.append(signal.SIGTERM)
        if len(interrupts) > 1 or (interrupts and not running):
            return Outcome(result=Result.STOPPED, reason="Stopped", message="Stopped without saving.")
        if report := driver.sync(stop=bool(interrupts)):
            running = report.running or report.activity in ("Learning", "SendingWeights")
            display.update(report.activity, report.progress, stopping=bool(interrupts))
            display.alert([*report.alerts, *filter(None, [report.trouble])])
    display.update("", outcome.progress, stopping=False)
    return outcome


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
        raise Refusal(outcome.reason, outcome.message)
    if outcome.phase == Phase.FAILED:
        raise Failure(outcome.reason, f"{outcome.message}\nThe logs are in {os.path.join(folder.uri, 'logs')}")
    if outcome.phase == Phase.SUSPENDED:
        terminal.say(f"{outcome.message} To go on, run it again with --output {shlex.quote(folder.uri)}")
        sys.exit(128 + signal.SIGINT)
    if spec.entrypoint:
        terminal.say(f"Succeeded. The run is in {folder.uri}", "green")
        return
    evaluation = outcome.progress.evaluation if outcome.progress else None
    if not (outcome.progress and outcome.progress.export):
        scored = (
            f" Held-out reward is {evaluation.last.reward:.3f}, over {evaluation.last.scored} episodes."
            if evaluation
            else f" The episodes are in {os.path.join(folder.uri, 'episodes')}"
        )
        terminal.say(f"Succeeded.{scored}", "green")
        return
    change = (
        f" Held-out reward went from {evaluation.first.reward:.3f} to {evaluation.last.reward:.3f}."
        if evaluation
        else ""
    )
    terminal.say(f"Succeeded.{change}\nThe trained model is in {os.path.join(folder.uri, 'export')}", "green")
