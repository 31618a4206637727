"""`rljob run` for a sweep. Each trial runs in its own process, with a run folder inside the sweep's folder."""

import hashlib
import json
import shlex
import subprocess
import time
from pathlib import Path

from rljob.storage import ownership, sweeps
from rljob.storage.folder import RunFolder, to_json_bytes
from rljob.storage.layout import LOCK_FILE, STATUS_FILE, SWEEP_FILE
from rljob_api import API_VERSION, KIND
from rljob_api.base import Json
from rljob_api.errors import Failure, Refusal
from rljob_api.manifest import RLSweep
from rljob_api.reasons import Reason
from rljob_api.status import Phase, RLJobStatus, now
from rljob_api.sweep import RLSweepStatus, TrialState, TrialStatus, TrialSummary
from rljob_cli import folder_lock, local, manifests, run_process, terminal
from rljob_cli.interrupts import InterruptCounter
from rljob_operator.sweeps.decide import decide, in_sweep_phase


def run(sweep: RLSweep, base: Path, output: Path | None) -> RLSweepStatus:
    """Runs or resumes a sweep in the folder `output`, and returns its status once it has succeeded or is suspended.

    Raises a `Failure` if the sweep is refused or no trial has a checkpoint, and `KeyboardInterrupt` if a signal
    suspended it.
    """
    path = (output or local.default_run_folder(sweep.metadata.name)).absolute()
    folder = RunFolder(path, str(path))
    search_space = sweep.spec.model_dump(mode="json", include={"template", "parameters"}, exclude_defaults=True)
    fingerprint = hashlib.sha256(json.dumps(search_space, sort_keys=True).encode()).hexdigest()[:16]
    record = sweeps.read(folder)
    if record and record.search != fingerprint:
        raise Refusal(
            Reason.INPUT_CHANGED, f"{path} holds a sweep with another template or parameters. Choose another folder."
        )
    if not record:
        if any(name != LOCK_FILE and not ownership.is_partial(name) for name in folder.names()):
            raise Refusal(Reason.NOT_A_RUN_FOLDER, f"{path} is not a sweep's folder, and is not empty. Choose another.")
        local.check_job(manifests.as_job(sweep), base, None)
    if sweep.spec.template.spec.gpus and sweep.spec.parallel > 1:
        terminal.notice("On one machine, trials that use GPUs run one at a time.")
        sweep = sweep.updated(spec=sweep.spec.updated(parallel=1))
    folder.check_writable()
    with folder_lock.hold(path), InterruptCounter() as interrupts:
        terminal.echo(f"{sweep.spec.trials} trials, {sweep.spec.parallel} at a time\nSweep folder: {path}")
        runner = LocalSweepRunner(sweep, base, folder, fingerprint)
        status = runner.run(record.status if record else RLSweepStatus(), interrupts)
    _report_result(status, path)
    if interrupts.count and status.phase == Phase.SUSPENDED:
        raise KeyboardInterrupt
    return status


class LocalSweepRunner:
    """Starts and stops a sweep's trials as local processes, following the same `decide` function as the operator."""

    def __init__(self, sweep: RLSweep, base: Path, folder: RunFolder, fingerprint: str) -> None:
        self._sweep = sweep
        self._base = base
        self._folder = folder
        self._fingerprint = fingerprint
        self._path = Path(folder.uri)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def run(self, status: RLSweepStatus, interrupts: InterruptCounter) -> RLSweepStatus:
        """Continues the sweep from `status` until it finishes or is asked to stop, and returns its last status."""
        while not (interrupts.count or folder_lock.consume_stop_request(self._path)):
            job_statuses = {
                trial.job: self._job_status(trial)
                for trial in status.trials
                if trial.job in self._processes or trial.seen
            }
            new_status = decide(self._sweep.spec, status, job_statuses, self._sweep.metadata.name, now())
            self._publish_status(status, new_status)
            status = new_status
            if status.phase != Phase.RUNNING:
                return status
            for trial in status.trials:
                if trial.state == TrialState.RUNNING and trial.job not in self._processes:
                    self._start(trial)
                elif trial.state == TrialState.STOPPING and trial.job in self._processes:
                    folder_lock.request_stop(self._path / trial.job)
            time.sleep(0.3)
        self._stop_trials(interrupts)
        suspended = in_sweep_phase(status, Phase.SUSPENDED, Reason.STOPPED, None, now())
        self._publish_status(status, suspended)
        return suspended

    def _stop_trials(self, interrupts: InterruptCounter) -> None:
        """Sends SIGTERM to the running trials, and again after each further interrupt, until all have exited."""
        terminal.echo("The trials save after their current steps.")
        forwarded_requests = 0
        while running := [process for process in self._processes.values() if process.poll() is None]:
            stop_requests = max(interrupts.count, 1)
            if stop_requests != forwarded_requests:
                forwarded_requests = stop_requests
                for process in running:
                    process.terminate()
            time.sleep(0.1)

    def _job_status(self, trial: TrialStatus) -> RLJobStatus:
        """Returns the status that the trial's RLJob would have in a cluster, judging by its process and its folder."""
        process = self._processes.get(trial.job)
        exit_code = process.poll() if process else None
        status = RunFolder(self._path / trial.job, "").status() or RLJobStatus()
        if trial.state == TrialState.STOPPING and not process:
            return status.updated(phase=Phase.SUSPENDED)
        if exit_code is None:  # Whatever is stored, the process may still retry, or has yet to be restarted.
            return status.updated(phase=Phase.RUNNING)
        recorded_its_failure = exit_code in (1, 2) and status.phase == Phase.FAILED
        if exit_code == 0 or recorded_its_failure or trial.state == TrialState.STOPPING:
            return status if status.finished else status.updated(phase=Phase.SUSPENDED)
        last_log_line = self._log_path(trial).read_text(errors="replace").strip().rpartition("\n")[2].strip()
        return status.updated(
            phase=Phase.FAILED, reason=Reason.DRIVER_LOST, message=f"It ended with code {exit_code}. {last_log_line}"
        )

    def _start(self, trial: TrialStatus) -> None:
        job: Json = {"apiVersion": API_VERSION, "kind": KIND, "metadata": {"name": trial.job}}
        job["spec"] = self._sweep.spec.trial(trial.parameters)
        self._log_path(trial).parent.mkdir(exist_ok=True)
        with self._log_path(trial).open("ab") as log:
            self._processes[trial.job] = run_process.start(job, self._base, self._path / trial.job, log)

    def _log_path(self, trial: TrialStatus) -> Path:
        return self._path / "logs" / f"{trial.job}.log"

    def _publish_status(self, old: RLSweepStatus, new: RLSweepStatus) -> None:
        """Stores the new status if it has changed, and prints a line for each trial whose state has changed."""
        if new != old:
            self._folder.backend.write(
                SWEEP_FILE, [to_json_bytes(sweeps.SweepRecord(search=self._fingerprint, status=new))]
            )
            self._folder.backend.write(STATUS_FILE, [to_json_bytes(new)])
        old_states = {trial.job: trial.state for trial in old.trials}
        for trial in new.trials:
            if trial.state != old_states.get(trial.job) and trial.state != TrialState.STOPPING:
                parameters = _format_parameters(trial.parameters)
                reward = f"  held-out {_format_held_out(trial)}" if trial.merit is not None else ""
                terminal.echo(f"{trial.job}  {trial.state:9}  {parameters}{reward}  {trial.message or ''}".rstrip())


def _format_held_out(candidate: TrialSummary) -> str:
    parts = []
    if candidate.reward is not None:
        parts.append(f"{candidate.reward:.3f}" + (f" ({candidate.faulted} faulted)" if candidate.faulted else ""))
    if candidate.loss is not None:
        parts.append(f"loss {candidate.loss:.3f}")
    return ", ".join(parts)


def _format_parameters(parameters: dict[str, object]) -> str:
    return ", ".join(f"{path}={json.dumps(value)}" for path, value in parameters.items())


def _report_result(status: RLSweepStatus, path: Path) -> None:
    """Prints the best trial, or how to resume a suspended sweep. Raises `Failure` if no trial has a checkpoint."""
    if status.phase == Phase.SUSPENDED:
        terminal.echo(f"To resume, run it again with --output {shlex.quote(str(path))}")
        return
    best = status.best
    if not (best and best.checkpoint):
        raise Failure(Reason(status.reason or Reason.FAILED), status.message or "")
    parameters = _format_parameters(best.parameters)
    terminal.echo(f"Succeeded. The best is {best.job}, at {_format_held_out(best)}, with {parameters}", "green")
    terminal.echo(f"Its checkpoint is {best.checkpoint.uri}")
